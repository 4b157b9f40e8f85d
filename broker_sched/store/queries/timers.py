"""What is due: jobs, ticks, and the permits of rate limits."""

import math
from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from broker_sched.model.states import State
from broker_sched.store.schema import jobs, schedules, slots
from broker_sched.store.sql import Condition, Connection, Row, ids_within, in_chunk, run_in_chunks

_PRIORITIES = range(10, -1, -1)


class NextTimes(NamedTuple):
    """When each kind of timer is next due. Infinity stands for never."""

    permit: float
    tick: float
    job_by_priority: dict[int, float]
    """The highest priority comes first."""


def _earliest(column: sa.Column[float], *conditions: Condition) -> sa.ScalarSelect[float]:
    return sa.select(sa.func.min(column)).where(column.is_not(None), *conditions).scalar_subquery()


# One probe for each priority, since sorting all that is due would grow with a backlog.
_by_priority = [_earliest(jobs.c.due_at, jobs.c.priority == priority) for priority in _PRIORITIES]
_next_times = sa.select(_earliest(slots.c.frees_at), _earliest(schedules.c.next_at), *_by_priority)
_due_jobs = (
    sa.select(jobs.c.id, sa.func.length(jobs.c.body))
    .where(jobs.c.priority == sa.bindparam("its_priority"), jobs.c.due_at <= sa.bindparam("now"))
    .order_by(jobs.c.due_at)
    .limit(sa.bindparam("most"))
    .with_for_update(skip_locked=True)
)


def next_times(connection: Connection) -> NextTimes:
    times = [math.inf if time is None else time for time in connection.execute(_next_times).one()]
    permit, tick, *job_times = times
    return NextTimes(permit, tick, dict(zip(_PRIORITIES, job_times, strict=True)))


def next_due(connection: Connection) -> float:
    times = next_times(connection)
    return min(times.permit, times.tick, *times.job_by_priority.values())


def due_jobs(connection: Connection, priorities: list[int], now: float, most: int) -> list[str]:
    """Locks due jobs and returns their ids, by priority and then by time, as many as fit."""
    found: list[Row] = []
    for priority in priorities:
        if len(found) < most:
            wanted = {"its_priority": priority, "now": now, "most": most - len(found)}
            found += connection.execute(_due_jobs, wanted).all()
    return ids_within(found)


def set_due_at(connection: Connection, ids: Collection[str], due_at: float | None) -> None:
    if ids:
        run_in_chunks(
            connection, jobs.update().where(in_chunk(jobs.c.id)).values(due_at=due_at), ids
        )


def wake_if_not_held(connection: Connection, job_id: str, now: float) -> None:
    """Makes a job due that is scheduled, or waits for permits."""
    has_timer = (jobs.c.state == str(State.SCHEDULED)) | jobs.c.blocked_on.is_not(None)
    connection.execute(jobs.update().where(jobs.c.id == job_id, has_timer).values(due_at=now))
