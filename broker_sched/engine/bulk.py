"""Changing and removing many jobs, a chunk at a time, so that the tracker gets its turns."""

import contextlib

import sqlalchemy as sa

from broker_sched.engine import cancel as cancelling
from broker_sched.engine import release
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import runs
from broker_sched.model.errors import JobNotFound, RequestFailed
from broker_sched.model.priority import from_property
from broker_sched.model.states import State
from broker_sched.protocol.events import PHASE_DEAD_LETTER
from broker_sched.protocol.notices import RUN
from broker_sched.protocol.requests import Filter, PickJob
from broker_sched.store.queries import job_status as reading
from broker_sched.store.queries.search import Condition, matching, search
from broker_sched.store.schema import aliases, askers, failed_attempts, jobs, notices, steps
from broker_sched.store.schema import runs as run_rows
from broker_sched.store.sql import among, each

CHUNK = 500
RETRYABLE = (State.FAILED, State.CANCELLED)

Progress = tuple[int, int | None]
"""How many jobs were changed, and the `seq` below which to go on, if any."""

# The steps of a running run are its business: a resume comes after its end.
IS_LEFT_ALONE = ~sa.exists().where(
    run_rows.c.id == jobs.c.run_id, run_rows.c.state == str(State.RUNNING)
)
IS_UNFINISHED = (jobs.c.state + "").in_([str(state) for state in State if not state.is_final])


def count(connection: sa.Connection, wanted: Filter, state: State | None, guard: Condition) -> int:
    query = sa.select(sa.func.count()).select_from(jobs).where(*matching(wanted, state), guard)
    return connection.scalar(query) or 0


def retry_job(turn: UnitOfWork, pick: PickJob) -> str:
    if (row := reading.find(turn.connection, pick)) is None:
        raise JobNotFound(f"there is no job {pick.id or (pick.task, pick.key)!r}")
    if row.state not in RETRYABLE:
        cause = f"job {row.id!r} is {row.state}; only a failed or cancelled job can be retried"
        raise RequestFailed(cause, "conflict")
    if not retry_chunk(turn, Filter([row.id]), State(row.state), None)[0]:
        cause = f"job {row.id!r} is a step of a run that is still running, or has no known body"
        raise RequestFailed(cause, "conflict")
    return str(row.id)


def retry_chunk(
    turn: UnitOfWork, wanted: Filter, state: State | None, before: int | None
) -> Progress:
    """Going down from `before`, none is met again after it fails anew. A step resumes its run."""
    seqs, before = search(turn.connection, wanted, state, before, CHUNK, IS_LEFT_ALONE)
    query = sa.select(jobs.c.id, sa.func.length(jobs.c.body)).where(jobs.c.seq.in_(seqs))
    sizes = turn.connection.execute(query.order_by(jobs.c.seq.desc())).all()
    rows = release.load(turn, release.within_memory(row[:2] for row in sizes))
    again = [row for row in rows if row.run_id is None and row.body is not None]
    for row in again:
        row.generation, row.attempt, row.phase, row.is_open = row.generation + 1, 1, 0, True
        row.priority = from_property(row.priority)
        row.needs = None  # A worker asks again, with the limits as they are now.
    release.advance(turn, again[::-1])
    total = len(again)
    for run_id in {row.run_id for row in rows if row.run_id is not None}:
        with contextlib.suppress(RequestFailed):
            runs.resume(turn, run_id)
            total += sum(row.run_id == run_id for row in rows)
    return total, seqs[len(rows) - 1] if len(rows) < len(seqs) else before


def cancel_chunk(
    turn: UnitOfWork, wanted: Filter, state: State | None, before: int | None
) -> Progress:
    seqs, before = search(turn.connection, wanted, state, before, CHUNK, IS_UNFINISHED)
    query = sa.select(jobs.c.id, jobs.c.state, jobs.c.generation, jobs.c.run_id)
    rows = turn.connection.execute(query.where(jobs.c.seq.in_(seqs))).all()
    cancelling.cancel_unfinished(turn, [row for row in rows if row.run_id is None])
    for row in rows:
        if row.run_id is not None:
            runs.cancel_job_or_fan_out(turn, PickJob(row.id))
    return len(rows), before


def purge_chunk(
    turn: UnitOfWork, wanted: Filter, state: State | None, before: int | None
) -> Progress:
    seqs, before = search(turn.connection, wanted, state, before, CHUNK, IS_LEFT_ALONE)
    ids = turn.connection.scalars(sa.select(jobs.c.id).where(jobs.c.seq.in_(seqs)))
    return _remove(turn.connection, list(ids)), before


def remove_if_ended_before(connection: sa.Connection, state: State, moment: float) -> int:
    """Returns how many rows went. A run goes as a whole, and a provisional cancel stays."""
    old = jobs.c.state == str(state), jobs.c.finished_at < moment
    alone = sa.select(jobs.c.id).where(
        *old, jobs.c.run_id.is_(None), jobs.c.phase >= PHASE_DEAD_LETTER
    )
    count = _remove(connection, list(connection.scalars(alone.limit(CHUNK))))
    noticed = sa.exists().where(notices.c.kind == RUN, notices.c.name == run_rows.c.id)
    old_runs = sa.select(run_rows.c.id).where(
        run_rows.c.state == str(state), run_rows.c.finished_at < moment, ~noticed
    )
    for run_id in connection.scalars(old_runs.limit(CHUNK // 10)).all():
        count += _remove(
            connection,
            list(connection.scalars(sa.select(jobs.c.id).where(jobs.c.run_id == run_id))),
        )
        connection.execute(steps.delete().where(steps.c.run_id == run_id))
        count += connection.execute(run_rows.delete().where(run_rows.c.id == run_id)).rowcount
        if count > 2 * CHUNK:
            break
    return count


def _remove(connection: sa.Connection, ids: list[str]) -> int:
    for table in (failed_attempts, aliases, askers):
        each(connection, table.delete().where(among(table.c.job_id)), ids)
    each(connection, jobs.delete().where(among(jobs.c.id)), ids)
    return len(ids)
