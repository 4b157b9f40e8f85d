"""Advice, from the model or the rules, and the decision that follows from it."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from broker_sched import Priority

Source = Literal["model", "cache", "rules", "caller"]

_LONGEST_TEXT = 200
_MOST_WARNINGS = 5


class Advice(msgspec.Struct):
    verdict: str
    priority: Annotated[int, Meta(ge=1, le=10)]
    reason: str
    estimated_wait: Annotated[float, Meta(ge=0, le=1e9)] | None
    warnings: list[str]

    def __post_init__(self) -> None:
        self.verdict = self.verdict.strip().upper()
        if self.verdict not in ("URGENT", "NORMAL", "DEFER"):
            raise ValueError("the verdict is not URGENT, NORMAL or DEFER")
        self.reason = self.reason[:_LONGEST_TEXT]
        self.warnings = [text[:_LONGEST_TEXT] for text in self.warnings[:_MOST_WARNINGS]]


def priority_of(advice: Advice, default_priority: int) -> int:
    if advice.verdict == "URGENT":
        return int(Priority.CRITICAL)
    if advice.verdict == "DEFER":
        return int(max(min(advice.priority, default_priority - 1), Priority.LOW))
    return advice.priority


def decide(source: Source, advice: Advice, default_priority: int) -> dict[str, Any]:
    """Turns advice into the decision that is stored as `meta["triage"]`."""
    return {
        "source": source,
        "verdict": advice.verdict,
        "priority": priority_of(advice, default_priority),
        "reason": advice.reason,
        "estimated_wait": advice.estimated_wait,
        "warnings": advice.warnings,
        "deferred": advice.verdict == "DEFER",
    }
