"""What one check of `broker-sched doctor` has found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    verdict: Literal["ok", "warning", "problem"]
    detail: str
    fix: str | None = None
