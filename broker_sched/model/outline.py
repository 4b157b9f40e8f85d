"""A whole run in brief, from which the dashboard draws its graph and its timeline."""

from typing import NamedTuple

import msgspec

# What an operator wants to see first comes first.
_BY_ATTENTION = (
    *("failed", "expired", "retrying", "running", "queued", "scheduled"),
    *("cancelled", "waiting", "skipped", "succeeded"),
)
_ATTENTION = {state: index for index, state in enumerate(_BY_ATTENTION)}


def attention_to(state: str) -> int:
    """Lower for a state that needs more attention."""
    return _ATTENTION[state]


class OutlineStep(msgspec.Struct, gc=False):
    name: str
    level: int
    after: list[str]
    task: str | None
    stored_state: str | None
    """None if its job is gone."""
    started_at: float | None = None
    finished_at: float | None = None
    items: dict[str, int] | None = None
    """For a fan-out, how many of its jobs are in each state."""

    @property
    def state(self) -> str:
        return self.stored_state or "failed"  # Only a dead letter can be purged from a run.

    @property
    def attention(self) -> int:
        return attention_to(self.state)


class Outline(NamedTuple):
    steps: list[OutlineStep]
    is_resumable: bool
