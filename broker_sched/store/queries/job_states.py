"""Every statement that writes a job's state. Only `engine.transitions` may call them."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from broker_sched.model import codec
from broker_sched.model.outcome import Outcome
from broker_sched.model.rank import PHASE_UNRELEASED, Rank
from broker_sched.model.states import State
from broker_sched.model.transitions import PERMANENT, Transition, may_replace
from broker_sched.store.queries import labels
from broker_sched.store.queries.jobs import SIZE
from broker_sched.store.rows import PENDING_COLUMNS, Copy, DeadLetter, PendingJob, Report
from broker_sched.store.schema import jobs
from broker_sched.store.sql import (
    BulkInsert,
    Condition,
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


_MERGED_COLUMNS = (*_REPORT_COLUMNS[:4], "priority", *_REPORT_COLUMNS[4:], "body")
_FROM_A_COPY = ("priority", "submitted_at", "body")
_SUBMITTED_AT = _REPORT_COLUMNS.index("submitted_at")
_TRACEPARENT = _REPORT_COLUMNS.index("traceparent")


def _is_newer(insert: Any) -> Condition:
    """`transitions.may_replace` in SQL."""
    reported_rank = sa.tuple_(*(insert.excluded[name] for name in Rank._fields))
    stored_rank = sa.tuple_(*columns(jobs, *Rank._fields))
    is_permanent = sa.and_(
        jobs.c.state.in_([sa.literal_column(f"'{state}'") for state in sorted(PERMANENT)]),
        jobs.c.generation == insert.excluded.generation,
    )
    return sa.and_(reported_rank > stored_rank, ~is_permanent)


def _changes_by_copy(insert: Any) -> dict[str, Any]:
    changes = {name: insert.excluded[name] for name in _FROM_A_COPY}
    changes["traceparent"] = sa.func.coalesce(jobs.c.traceparent, insert.excluded.traceparent)
    return changes


def _changes_by_report(insert: Any) -> dict[str, Any]:
    kept = ("id", "task", "queue", "submitted_at")
    changes = {name: insert.excluded[name] for name in _REPORT_COLUMNS if name not in kept}
    changes["due_at"] = changes["blocked_on"] = sa.null()
    changes["traceparent"] = sa.func.coalesce(insert.excluded.traceparent, jobs.c.traceparent)
    return changes


def _fill_in_if_bodiless(insert: Any) -> Any:
    return insert.on_conflict_do_update(
        index_elements=[jobs.c.id], set_=_changes_by_copy(insert), where=jobs.c.body.is_(None)
    )


def _replace_if_newer(insert: Any) -> Any:
    return insert.on_conflict_do_update(
        index_elements=[jobs.c.id], set_=_changes_by_report(insert), where=_is_newer(insert)
    )


def _fill_in_and_replace(insert: Any) -> Any:
    """Both of the above, each under its own guard."""
    fills_in = jobs.c.body.is_(None) & insert.excluded.body.is_not(None)
    is_newer = _is_newer(insert)
    changes: dict[str, Any] = {}
    for guard, by_one in (
        (fills_in, _changes_by_copy(insert)),
        (is_newer, _changes_by_report(insert)),
    ):
        for name, value in by_one.items():
            changes[name] = sa.case((guard, value), else_=changes.get(name, jobs.c[name]))
    return insert.on_conflict_do_update(
        index_elements=[jobs.c.id], set_=changes, where=fills_in | is_newer
    )


_upsert_copies = BulkInsert(jobs, _COPY_COLUMNS, _fill_in_if_bodiless, lock_order="id")
_upsert_reports = BulkInsert(jobs, _REPORT_COLUMNS, _replace_if_newer, lock_order="id")
_upsert_merged = BulkInsert(jobs, _MERGED_COLUMNS, _fill_in_and_replace, lock_order="id")


def record(
    connection: Connection,
    publish: Transition,
    copies: Sequence[Copy],
    reports: Sequence[Report | DeadLetter],
    now: float,
) -> None:
    """Adds published jobs, and writes reports over their rows unless those know better already.

    All that a batch says of one job is merged into one write. One statement then locks all the
    rows in the order of their ids, so two servers can record at once.
    """
    first_copies = {copy.id: copy for copy in reversed(copies)}
    best, overruled = _best_reports(reports)
    state = str(publish.target)
    if not best:
        unique = [first_copies[job_id] for job_id in dict.fromkeys(copy.id for copy in copies)]
        _upsert_copies.run(connection, [_copy_row(copy, state) for copy in unique])
    elif not copies:
        _upsert_reports.run(connection, [_report_row(report, now) for report in best.values()])
    else:
        ids = dict.fromkeys([*(copy.id for copy in copies), *best])
        rows = [_merged_row(first_copies.get(each), best.get(each), state, now) for each in ids]
        _upsert_merged.run(connection, rows)
    _upsert_reports.run(connection, [_report_row(report, now) for report in overruled.values()])
    labels.add(connection, copies)


_ByJob = dict[str, Report | DeadLetter]


def _best_reports(reports: Sequence[Report | DeadLetter]) -> tuple[_ByJob, _ByJob]:
    """For each job the report that replaces all others, and the highest one that it overrules.

    A success overrules the later attempts of a second execution. But if the row is at such an
    attempt already, the success does not apply, and the overruled report must.
    """
    best: _ByJob = {}
    overruled: _ByJob = {}
    for report in reports:
        job_id = report.event.id
        earlier = best.get(job_id)
        if earlier is None or may_replace(earlier.event.state, earlier.rank, report.rank):
            best[job_id] = report
        elif report.rank > overruled.get(job_id, earlier).rank:
            overruled[job_id] = report
    return best, overruled


def _copy_row(copy: Copy, state: str) -> tuple[Any, ...]:
    """The values of `_COPY_COLUMNS`."""
    return (
        copy.id,
        state,
        copy.task,
        copy.queue,
        copy.priority,
        1,
        1,
        PHASE_UNRELEASED,
        copy.submitted_at,
        copy.traceparent,
        copy.body,
    )


def _merged_row(
    copy: Copy | None, report: Report | DeadLetter | None, state: str, now: float
) -> tuple[Any, ...]:
    """The values of `_MERGED_COLUMNS`."""
    values: list[Any]
    if report is not None:
        values = list(_report_row(report, now))
    else:
        assert copy is not None
        values = [copy.id, state, copy.task, copy.queue, 1, 1, PHASE_UNRELEASED]
        values += [None] * (len(_REPORT_COLUMNS) - len(values))
    if copy is None:
        return (*values[:4], None, *values[4:], None)
    values[_SUBMITTED_AT] = copy.submitted_at
    values[_TRACEPARENT] = values[_TRACEPARENT] or copy.traceparent
    return (*values[:2], copy.task, copy.queue, copy.priority, *values[4:], copy.body)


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
    kept = ("id", "submitted_at", "key", "schedule", "tick")
    changes = {name: insert.excluded[name] for name in PENDING_COLUMNS if name not in kept}
    # After a restore, a worker's report may have made the row before the job's run did.
    for name in ("run_id", "step", "item"):
        changes[name] = sa.func.coalesce(jobs.c[name], insert.excluded[name])
    changes["run_at"] = sa.func.coalesce(insert.excluded.run_at, jobs.c.run_at)
    for name in set(_REPORT_COLUMNS) - set(PENDING_COLUMNS):  # They were the last attempt's.
        changes[name] = sa.null()
    return insert.on_conflict_do_update(index_elements=[jobs.c.id], set_=changes)


_upsert_pending = BulkInsert(jobs, PENDING_COLUMNS, _replace_whole)
_insert_pending = BulkInsert(jobs, PENDING_COLUMNS)


_mark_released = (
    jobs.update()
    .where(in_chunk(jobs.c.id))
    .values(state=str(State.QUEUED), due_at=None, blocked_on=None, released_at=sa.bindparam("now"))
)


def save(connection: Connection, pending: Sequence[PendingJob]) -> None:
    """Writes whole jobs, over any rows that they have."""
    if pending and all(job.is_unchanged and job.state is State.QUEUED for job in pending):
        ids = [job.id for job in pending]
        run_in_chunks(connection, _mark_released, ids, now=pending[0].released_at)
        return
    _insert_pending.run(connection, [_pending_row(job) for job in pending if job.is_new])
    _upsert_pending.run(connection, [_pending_row(job) for job in pending if not job.is_new])
    labels.add(connection, pending)


def _pending_row(job: PendingJob) -> tuple[Any, ...]:
    return (job.id, str(job.state), *msgspec.structs.astuple(job)[2 : len(PENDING_COLUMNS)])


_update = (
    jobs.update()
    .where(in_chunk(jobs.c.id))
    .returning(*columns(jobs, "id", "task", "queue", "generation", "attempt"))
    .returning(*columns(jobs, "traceparent", "properties"), SIZE)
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
