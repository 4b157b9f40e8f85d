"""Every statement that writes a job's state. Only `engine.transitions` may call them."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from broker_sched.model import codec
from broker_sched.model.outcome import Outcome
from broker_sched.model.rank import Rank
from broker_sched.model.transitions import PERMANENT, PUBLISH, Transition
from broker_sched.store.rows import PENDING_COLUMNS, Copy, DeadLetter, PendingJob, Report
from broker_sched.store.schema import jobs
from broker_sched.store.sql import (
    BulkInsert,
    Connection,
    Row,
    columns,
    in_chunk,
    run_in_chunks,
    state_in,
    unindexed,
)

_COPY_COLUMNS = (
    "id",
    "state",
    "task",
    "queue",
    "priority",
    "generation",
    "attempt",
    "phase",
    "submitted_at",
    "traceparent",
    "body",
)


def _fill_in_if_bodiless(insert: Any) -> Any:
    changes = {name: insert.excluded[name] for name in ("priority", "submitted_at", "body")}
    changes["traceparent"] = sa.func.coalesce(jobs.c.traceparent, insert.excluded.traceparent)
    return insert.on_conflict_do_update(
        index_elements=[jobs.c.id], set_=changes, where=jobs.c.body.is_(None)
    )


_insert_copies = BulkInsert(jobs, _COPY_COLUMNS, _fill_in_if_bodiless)


def insert_if_absent(connection: Connection, copies: Sequence[Copy]) -> None:
    """Adds published jobs. Where an event came first, the copy only supplies what that lacked."""
    state = str(PUBLISH.target)
    rows = [
        (c.id, state, c.task, c.queue, c.priority, 1, 1, 0, c.submitted_at, c.traceparent, c.body)
        for c in copies
    ]
    _insert_copies.run(connection, rows)


_REPORT_COLUMNS = (
    "id",
    "state",
    "task",
    "queue",
    "generation",
    "attempt",
    "phase",
    "submitted_at",
    "picked_at",
    "started_at",
    "finished_at",
    "retry_at",
    "worker",
    "reason",
    "error_type",
    "traceparent",
    "progress",
    "error",
    "result",
)


def _replace_if_newer(insert: Any) -> Any:
    """The guard is `transitions.may_replace` in SQL."""
    reported_rank = sa.tuple_(*(insert.excluded[name] for name in Rank._fields))
    stored_rank = sa.tuple_(*columns(jobs, *Rank._fields))
    is_permanent = sa.and_(
        jobs.c.state.in_([sa.literal_column(f"'{state}'") for state in sorted(PERMANENT)]),
        jobs.c.generation == insert.excluded.generation,
    )
    kept = ("id", "task", "queue", "submitted_at")
    changes = {name: insert.excluded[name] for name in _REPORT_COLUMNS if name not in kept}
    changes["due_at"] = changes["blocked_on"] = sa.null()
    changes["traceparent"] = sa.func.coalesce(insert.excluded.traceparent, jobs.c.traceparent)
    return insert.on_conflict_do_update(
        index_elements=[jobs.c.id],
        set_=changes,
        where=sa.and_(reported_rank > stored_rank, ~is_permanent),
    )


_upsert_reports = BulkInsert(jobs, _REPORT_COLUMNS, _replace_if_newer)


def upsert_if_newer(
    connection: Connection, reports: Sequence[Report | DeadLetter], now: float
) -> None:
    """Writes each report over its job's row, unless the row knows better already."""
    _upsert_reports.run(connection, [_report_row(report, now) for report in reports])


def _report_row(report: Report | DeadLetter, now: float) -> tuple[Any, ...]:
    """The values of `_REPORT_COLUMNS`."""
    event = report.event
    error = event.error
    return (
        event.id,
        str(event.state),
        event.task,
        event.queue,
        event.generation,
        event.attempt,
        report.phase,
        event.picked_at or now,
        event.picked_at,
        event.started_at,
        event.finished_at,
        event.retry_at,
        report.worker if event.picked_at else None,
        event.reason,
        error and error.type,
        event.traceparent,
        event.progress and codec.encode(event.progress),
        error and codec.encode(error),
        bytes(event.result) or None,
    )


def _replace_whole(insert: Any) -> Any:
    kept = ("id", "submitted_at", "key", "run_id", "step", "item", "schedule", "tick")
    changes = {name: insert.excluded[name] for name in PENDING_COLUMNS if name not in kept}
    changes["run_at"] = sa.func.coalesce(insert.excluded.run_at, jobs.c.run_at)
    for name in set(_REPORT_COLUMNS) - set(PENDING_COLUMNS):  # They were the last attempt's.
        changes[name] = sa.null()
    return insert.on_conflict_do_update(index_elements=[jobs.c.id], set_=changes)


_upsert_pending = BulkInsert(jobs, PENDING_COLUMNS, _replace_whole)


def save(connection: Connection, pending: Sequence[PendingJob]) -> None:
    """Writes whole jobs, over any rows that they have."""
    count = len(PENDING_COLUMNS)
    rows = [(job.id, str(job.state), *msgspec.structs.astuple(job)[2:count]) for job in pending]
    _upsert_pending.run(connection, rows)


_update = (
    jobs.update()
    .where(in_chunk(jobs.c.id))
    .returning(*columns(jobs, "id", "task", "queue", "generation", "attempt"))
    .returning(*columns(jobs, "traceparent", "properties"))
)


def update_if_in_source_state(
    connection: Connection,
    transition: Transition,
    ids: Collection[str],
    outcome: Outcome,
    now: float,
) -> list[Row]:
    """Gives jobs the transition's target state, and returns those that it applied to."""
    values: dict[str, Any] = {"state": str(transition.target)}
    if transition.phase is not None:
        values["phase"] = transition.phase
    if transition.target.is_final:
        values.update(
            finished_at=now,
            due_at=None,
            blocked_on=None,
            retry_at=None,
            reason=outcome.reason and str(outcome.reason),
            error_type=outcome.error and outcome.error.type,
            error=outcome.error and codec.encode(outcome.error),
        )
    if outcome.result:
        values["result"] = bytes(outcome.result)
    guard = state_in(unindexed(jobs.c.state), transition.sources)
    return run_in_chunks(connection, _update.where(guard).values(values), ids)
