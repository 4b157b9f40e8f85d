"""What the engine reads and writes about runs."""

from collections.abc import Collection, Iterable
from typing import Any

import sqlalchemy as sa

from broker_sched.model import codec
from broker_sched.model.errors import JobNotFound
from broker_sched.model.rank import PHASE_UNRELEASED
from broker_sched.model.states import UNFINISHED_STATES, State
from broker_sched.store import prepared
from broker_sched.store.queries.journals import IS_CLEANING_UP
from broker_sched.store.schema import jobs, journals, runs
from broker_sched.store.sql import Connection, Row, in_chunk, run_in_chunks, state_in

_this_run = runs.c.id == sa.bindparam("run")
_get = sa.select(*(c for c in runs.c if c.name not in ("meta", "params"))).where(_this_run)
_update = runs.update().where(_this_run)
_unfinished_jobs = sa.select(jobs.c.id, jobs.c.state).where(
    jobs.c.run_id == sa.bindparam("run"), state_in(jobs.c.state, UNFINISHED_STATES)
)


def find(connection: Connection, run_id: str) -> Row | None:
    """A run's row, without its `meta` and `params`."""
    return next(iter(prepared.run(connection, _get, {"run": run_id})), None)


def get(connection: Connection, run_id: str) -> Row:
    if run := find(connection, run_id):
        return run
    raise JobNotFound(f"there is no run {run_id!r}")


def existing(connection: Connection, ids: Collection[str]) -> set[str]:
    query = sa.select(runs.c.id).where(in_chunk(runs.c.id))
    return {row.id for row in run_in_chunks(connection, query, ids)}


def find_same(connection: Connection, run_id: str, name: str, key: str | None) -> str | None:
    """The id of a run that has this id, or this workflow name and key."""
    is_same = runs.c.id == run_id
    if key is not None:
        is_same |= sa.and_(runs.c.key == key, runs.c.name == name)
    found: str | None = connection.scalar(sa.select(runs.c.id).where(is_same).limit(1))
    return found


def params(connection: Connection, run_id: str) -> dict[str, Any]:
    stored = connection.execute(sa.select(runs.c.params).where(runs.c.id == run_id)).scalar_one()
    found: dict[str, Any] = codec.decode(stored)
    return found


def insert(connection: Connection, **values: Any) -> None:
    connection.execute(runs.insert(), values)


def update(connection: Connection, run_id: str, **values: Any) -> None:
    prepared.run(connection, _update, {"run": run_id, **values})


def has_unfinished_jobs(connection: Connection, run_id: str) -> bool:
    return connection.scalar(_unfinished_jobs.limit(1), {"run": run_id}) is not None


def jobs_in(
    connection: Connection, run_id: str, states: Iterable[State | None], most: int
) -> list[str]:
    """The ids of some of the run's jobs in these states, except those that clean up."""
    query = sa.select(jobs.c.id).where(jobs.c.run_id == run_id, state_in(jobs.c.state, states))
    return list(connection.scalars(query.where(~IS_CLEANING_UP).limit(most)))


def running_functions(connection: Connection, run_id: str, most: int) -> list[str]:
    """The ids of some of the run's durable functions that are in workers, and not cancelled."""
    query = sa.select(jobs.c.id).where(
        jobs.c.run_id == run_id,
        jobs.c.state == str(State.RUNNING),
        sa.exists().where(journals.c.job_id == jobs.c.id, journals.c.stretch.is_not(None)),
        ~IS_CLEANING_UP,
    )
    return list(connection.scalars(query.limit(most)))


def results_within(connection: Connection, run_id: str, most_bytes: int) -> dict[str, bytes] | None:
    """By name, the result of each step that has succeeded. None if they are too large together."""
    wanted = jobs.c.run_id == run_id, jobs.c.state == str(State.SUCCEEDED), jobs.c.item.is_(None)
    size = sa.func.sum(sa.func.length(jobs.c.result) + sa.func.length(jobs.c.step))
    if (connection.scalar(sa.select(size).where(*wanted)) or 0) > most_bytes:
        return None
    return dict(connection.execute(sa.select(jobs.c.step, jobs.c.result).where(*wanted)).all())


def a_failed_step(connection: Connection, run_id: str) -> Row | None:
    is_failed = (jobs.c.state == str(State.FAILED)) & jobs.c.error.is_not(None)
    query = sa.select(jobs.c.step, jobs.c.error).where(jobs.c.run_id == run_id, is_failed)
    return connection.execute(query.limit(1)).first()


def running_jobs(connection: Connection, run_id: str, most: int, *, fan_outs: bool) -> list[str]:
    """The ids of some of the run's fan-outs that are running, or of its jobs in workers."""
    is_fan_out = jobs.c.phase == PHASE_UNRELEASED
    query = sa.select(jobs.c.id).where(
        jobs.c.run_id == run_id,
        jobs.c.state == str(State.RUNNING),
        is_fan_out if fan_outs else ~is_fan_out,
    )
    return list(connection.scalars(query.limit(most)))
