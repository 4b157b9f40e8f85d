"""Where the time went, in a run or in a durable function. Positions are from 0 to 100."""

import heapq
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from broker_sched.model.outline import OutlineStep
from broker_sched.model.status import JobStatus, JournalStep, RunStatus

MOST_ROWS = 60

_WAITS = ("sleep", "signal")
_THINNEST = 0.4


@dataclass(slots=True)
class Row:
    subject: Any
    """An `OutlineStep` or a `JournalStep`."""
    ready_at: float
    started_at: float
    ended_at: float
    is_critical: bool = False
    """Whether it is on the chain of steps that has decided how long the run took."""
    waiting: tuple[float, float] = (0, 0)
    """The left edge and the width of its bar for the wait."""
    running: tuple[float, float] = (0, 0)

    @property
    def waited(self) -> float:
        return self.started_at - self.ready_at

    @property
    def ran(self) -> float:
        return self.ended_at - self.started_at


def of_run(steps: Sequence[OutlineStep], run: RunStatus) -> list[Row]:
    """The steps that have started. Of very many, the critical ones and then the longest."""
    began = run.submitted_at.timestamp()
    now = run.finished_at.timestamp() if run.finished_at else time.time()
    ends = {step.name: step.finished_at for step in steps if step.finished_at}
    rows = {}
    for step in steps:
        if step.started_at or step.items:
            ready_at = max([began, *filter(None, map(ends.get, step.after))])
            # Workers' clocks differ, and a fan-out has no start of its own.
            started_at = max(step.started_at or ready_at, began)
            ended_at = max(step.finished_at or now, started_at)
            rows[step.name] = Row(step, min(ready_at, started_at), started_at, ended_at)

    # The chain goes on through a step that was skipped, which has an end but no row.
    ends |= {name: row.ended_at for name, row in rows.items()}
    parents = {step.name: step.after for step in steps}
    candidates: Iterable[str] = rows
    while (last := max(candidates, key=ends.__getitem__, default=None)) is not None:
        if last in rows:
            rows[last].is_critical = True
        candidates = [name for name in parents[last] if name in ends]
    chosen = heapq.nlargest(
        MOST_ROWS, rows.values(), key=lambda row: (row.is_critical, row.ended_at - row.ready_at)
    )
    return _placed(sorted(chosen, key=lambda row: row.started_at), began)


def of_journal(steps: Sequence[JournalStep], job: JobStatus) -> list[Row]:
    now = job.finished_at.timestamp() if job.state.is_final and job.finished_at else time.time()
    rows = []
    for step in steps:
        began = step.started_at.timestamp()
        ended = max(step.finished_at.timestamp() if step.finished_at else now, began)
        rows.append(Row(step, began, ended if step.kind in _WAITS else began, ended))
    return _placed(rows, min((row.ready_at for row in rows), default=0))


def _placed(rows: list[Row], began: float) -> list[Row]:
    span = max((row.ended_at for row in rows), default=began) - began or 1

    def bar(start: float, end: float) -> tuple[float, float]:
        width = max(100 * (end - start) / span, _THINNEST) if end > start else 0
        return round(min(100 * (start - began) / span, 100 - width), 2), round(width, 2)

    for row in rows:
        row.waiting = bar(row.ready_at, row.started_at)
        row.running = bar(row.started_at, row.ended_at)
    return rows
