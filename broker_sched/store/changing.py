"""Replaying and removing jobs, a chunk at a time, so that the tracker gets its turns."""

import contextlib

import sqlalchemy as sa

from broker_sched.model.control import Filter
from broker_sched.model.errors import RequestFailed
from broker_sched.model.events import PHASE_DEAD_LETTER
from broker_sched.model.notices import RUN
from broker_sched.model.priority import Priority
from broker_sched.model.states import State
from broker_sched.store import release, runs
from broker_sched.store.reading import matching
from broker_sched.store.schema import aliases, askers, failed_attempts, jobs, notices, steps
from broker_sched.store.schema import runs as run_rows
from broker_sched.store.sql import among, each
from broker_sched.store.turn import Turn

CHUNK = 500

Progress = tuple[int, int | None]
"""How many jobs were changed, and the `seq` below which to go on, if any."""

# The steps of a running run are its business: a resume comes after its end.
_in_running_run = sa.exists().where(
    run_rows.c.id == jobs.c.run_id, run_rows.c.state == str(State.RUNNING)
)


def count_dead(connection: sa.Connection, wanted: Filter) -> int:
    query = sa.select(sa.func.count()).select_from(jobs).where(*_dead(wanted, None))
    return connection.scalar(query) or 0


def replay_if_dead(turn: Turn, wanted: Filter, before: int | None) -> Progress:
    """Going down from `before`, none is met again after it fails anew. A step resumes its run."""
    query = sa.select(jobs.c.id, sa.func.length(jobs.c.body), jobs.c.seq).where(
        *_dead(wanted, before)
    )
    found = turn.connection.execute(query.order_by(jobs.c.seq.desc()).limit(CHUNK)).all()
    rows = release.load(turn, release.within_memory(row[:2] for row in found))
    again = [row for row in rows if row.run_id is None and row.body is not None]
    for row in again:
        row.generation, row.attempt, row.phase, row.is_open = row.generation + 1, 1, 0, True
        row.priority = min(row.priority or Priority.MEDIUM.value, Priority.CRITICAL.value)
        row.needs = None  # A worker asks again, with the limits as they are now.
    release.advance(turn, again[::-1])
    count = len(again)
    for run_id in {row.run_id for row in rows if row.run_id is not None}:
        with contextlib.suppress(RequestFailed):
            runs.resume(turn, run_id)
            count += sum(row.run_id == run_id for row in rows)
    return count, found[len(rows) - 1].seq if rows else None


def purge_if_dead(turn: Turn, wanted: Filter, before: int | None) -> Progress:
    query = sa.select(jobs.c.seq, jobs.c.id).where(*_dead(wanted, before))
    rows = turn.connection.execute(query.order_by(jobs.c.seq.desc()).limit(CHUNK)).all()
    return _remove(turn.connection, [row.id for row in rows]), rows[-1].seq if rows else None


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


def _dead(wanted: Filter, before: int | None) -> list[sa.ColumnElement[bool]]:
    earlier = [] if before is None else [jobs.c.seq < before]
    return [*matching(wanted, State.FAILED), *earlier, ~_in_running_run]


def _remove(connection: sa.Connection, ids: list[str]) -> int:
    for table in (failed_attempts, aliases, askers):
        each(connection, table.delete().where(among(table.c.job_id)), ids)
    each(connection, jobs.delete().where(among(jobs.c.id)), ids)
    return len(ids)
