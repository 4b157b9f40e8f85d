"""What the engine reads and writes about jobs, apart from their states."""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from broker_sched.model import codec
from broker_sched.model.rank import PHASE_DEAD_LETTER, PHASE_ENDED, PHASE_UNRELEASED
from broker_sched.model.states import FINAL_STATES, State
from broker_sched.protocol.requests import PickJob
from broker_sched.store.rows import PENDING_COLUMNS, DeadLetter, PendingJob, Report
from broker_sched.store.schema import (
    aliases,
    askers,
    failed_attempts,
    job_labels,
    job_logs,
    jobs,
    journals,
    key_holds,
)
from broker_sched.store.sql import (
    BulkInsert,
    Connection,
    Row,
    columns,
    ids_within,
    in_chunk,
    run_in_chunks,
    skip_existing,
    state_in,
    unindexed,
)

_BRIEF = columns(
    jobs, "id", "state", "generation", "attempt", "phase", "is_open", "run_id", "step", "item"
)
"""What most decisions need to know about a job. The functions below call it a brief row."""

SIZE = (
    sa.func.coalesce(sa.func.length(jobs.c.body), 0)
    + sa.func.coalesce(sa.func.length(jobs.c.result), 0)
).label("size")
"""The bytes of a job's large columns. Neither database reads the values for it."""

HAS_ENDED = sa.and_(
    jobs.c.phase >= PHASE_DEAD_LETTER, state_in(unindexed(jobs.c.state), sorted(FINAL_STATES))
)
"""A job is over for good. Neither a retry nor a provisional cancel counts."""

_brief = sa.select(*_BRIEF).where(in_chunk(jobs.c.id))
_sizes = sa.select(jobs.c.id, SIZE).where(in_chunk(jobs.c.id))
_locked = _brief.add_columns(jobs.c.fair_key).order_by(jobs.c.id).with_for_update()
_ended = _brief.where(jobs.c.phase >= PHASE_DEAD_LETTER)
_pending = sa.select(*columns(jobs, *PENDING_COLUMNS)).where(in_chunk(jobs.c.id)).with_for_update()
_first_id = sa.select(aliases.c.job_id).where(aliases.c.id == sa.bindparam("job")).scalar_subquery()
_by_id = sa.select(*_BRIEF).where(jobs.c.id == sa.func.coalesce(_first_id, sa.bindparam("job")))
_by_key = sa.select(*_BRIEF).filter_by(key=sa.bindparam("its_key"), task=sa.bindparam("its_task"))
_update = jobs.update().where(in_chunk(jobs.c.id))


def get(connection: Connection, ids: Collection[str]) -> list[Row]:
    """The brief rows of those of the jobs that exist."""
    return run_in_chunks(connection, _brief, ids)


def lock(connection: Connection, ids: Collection[str]) -> list[Row]:
    """Like `get`, with `fair_key`. No other transaction can change the rows until this one ends."""
    return run_in_chunks(connection, _locked, sorted(ids))


def get_if_ended(connection: Connection, ids: Collection[str]) -> list[Row]:
    """The brief rows of those of the jobs whose latest attempt has ended."""
    return run_in_chunks(connection, _ended, ids)


def find(connection: Connection, pick: PickJob, *, locks: bool = False) -> Row | None:
    """A job's brief row, by its id or key. A duplicate's id leads to the first job."""
    query = _by_key if pick.id is None else _by_id
    query = query.with_for_update(of=jobs) if locks else query
    return connection.execute(
        query, {"job": pick.id, "its_key": pick.key, "its_task": pick.task}
    ).first()


def load(connection: Connection, ids: Sequence[str]) -> list[PendingJob]:
    """Locks and returns whole jobs, in the order of `ids`. It leaves out those that are gone."""
    found = {}
    for row in run_in_chunks(connection, _pending, ids):
        fields: dict[str, Any] = dict(zip(PENDING_COLUMNS, row, strict=True))
        fields["state"] = State(row.state)
        found[row.id] = PendingJob(**fields)
    return [found[job_id] for job_id in ids if job_id in found]


def newest_that_fit(connection: Connection, seqs: Sequence[int]) -> list[str]:
    """The ids of as many of these jobs as one transaction may handle, newest first."""
    sizes = sa.select(jobs.c.id, SIZE).where(jobs.c.seq.in_(seqs))
    return ids_within(connection.execute(sizes.order_by(jobs.c.seq.desc())).all())


def first_that_fit(connection: Connection, ids: Sequence[str]) -> list[str]:
    """As many of these ids as one transaction may change. SQLite rewrites a row whole."""
    sizes = dict(run_in_chunks(connection, _sizes, ids))
    return ids_within((job_id, sizes.get(job_id)) for job_id in ids)


def outcomes(connection: Connection, ids: Collection[str]) -> list[Row]:
    query = sa.select(*columns(jobs, "id", "task", "state", "result", "error", "error_type"))
    return run_in_chunks(connection, query.where(in_chunk(jobs.c.id)), ids)


def unmasked_body(connection: Connection, job_id: str) -> bytes:
    return connection.scalar(sa.select(jobs.c.body).where(jobs.c.id == job_id)) or b""


def remove(connection: Connection, ids: Collection[str]) -> None:
    """Deletes jobs, with their failed attempts, labels, logs and duplicates. Journals go later."""
    discard = journals.update().where(in_chunk(journals.c.job_id)).values(job_id=None)
    run_in_chunks(connection, discard, ids)
    for table in (failed_attempts, job_labels, job_logs, key_holds, aliases, askers):
        run_in_chunks(connection, table.delete().where(in_chunk(table.c.job_id)), ids)
    run_in_chunks(connection, jobs.delete().where(in_chunk(jobs.c.id)), ids)


# Failed attempts and dead letters

_add_failures = BulkInsert(failed_attempts, on_conflict=skip_existing)
_failures = sa.select(*columns(failed_attempts, "job_id", "generation", "attempt")).where(
    in_chunk(failed_attempts.c.job_id)
)
_keep_letter = (
    jobs.update()
    .where(jobs.c.id == sa.bindparam("job"), jobs.c.state == str(State.FAILED))
    .values(properties=sa.bindparam("its_properties"), body=sa.bindparam("its_body"))
)


def add_failed_attempts(connection: Connection, reports: Sequence[Report]) -> None:
    _add_failures.run(connection, [_failure_row(report) for report in reports])


def _failure_row(report: Report) -> tuple[Any, ...]:
    event = report.event
    return (
        event.id,
        event.generation,
        event.attempt,
        report.worker,
        event.picked_at,
        event.started_at,
        event.finished_at,
        event.reason,
        event.error and codec.encode(event.error),
    )


def recorded_failures(connection: Connection, ids: Collection[str]) -> set[tuple[str, int, int]]:
    """The id, generation and attempt of each failed attempt of these jobs."""
    return set(map(tuple, run_in_chunks(connection, _failures, ids)))


def keep_letters_if_failed(connection: Connection, letters: Sequence[DeadLetter]) -> None:
    """Stores the messages for a replay. The body too, since two jobs may share an id."""
    rows = [
        {"job": letter.event.id, "its_properties": letter.properties, "its_body": letter.body}
        for letter in letters
    ]
    if rows:
        connection.execute(_keep_letter, rows)


# Retries that are cancelled

_is_retrying = jobs.c.state == str(State.RETRYING)


def retrying_after(connection: Connection, ids: Collection[str], moment: float) -> set[str]:
    """Those of the jobs whose retry comes later than `moment`."""
    query = sa.select(jobs.c.id).where(in_chunk(jobs.c.id), _is_retrying, jobs.c.retry_at > moment)
    return {row.id for row in run_in_chunks(connection, query, ids)}


def begin_next_attempt_if_retrying(connection: Connection, ids: Collection[str]) -> None:
    """Makes the row describe the attempt that waits in the retry ladder, not the failed one."""
    statement = _update.where(_is_retrying, jobs.c.phase == PHASE_ENDED).values(
        attempt=jobs.c.attempt + 1, phase=PHASE_UNRELEASED, started_at=None
    )
    run_in_chunks(connection, statement, ids)


# Closing

# Closing and reading in one statement makes each end count once.
_close = (
    _update.where(jobs.c.is_open, HAS_ENDED)
    .values(is_open=False, due_at=None)
    .returning(*columns(jobs, "id", "state", "generation", "reason"))
    .returning(*columns(jobs, "run_id", "step", "item", "schedule", "tick"))
)


def close_if_ended(connection: Connection, ids: Collection[str]) -> list[Row]:
    """Returns the jobs that were open and are final. A provisional cancel is no end."""
    return run_in_chunks(connection, _close, ids)


def close_unconditionally(connection: Connection, ids: Collection[str]) -> None:
    """Makes sure that nothing follows from the end of these jobs."""
    run_in_chunks(connection, _update.values(is_open=False), ids)
