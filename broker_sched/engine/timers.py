"""What is due, and when the next thing will be."""

import math

import sqlalchemy as sa

from broker_sched.engine import limits, release
from broker_sched.engine.schedules import ticks as ticking
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model.errors import JobNotFound, RequestFailed
from broker_sched.model.states import State
from broker_sched.model.times import read_time
from broker_sched.protocol.requests import MoveJob
from broker_sched.store.queries import job_status as reading
from broker_sched.store.schema import jobs, schedules, slots
from broker_sched.store.sql import among, each

_CHUNK = 1000
_PRIORITIES = range(10, -1, -1)


def _earliest(
    column: sa.Column[float], *conditions: sa.ColumnElement[bool]
) -> sa.ScalarSelect[float]:
    return sa.select(sa.func.min(column)).where(column.is_not(None), *conditions).scalar_subquery()


# One probe for each priority, since sorting all that is due would grow with a backlog.
_by_priority = [_earliest(jobs.c.due_at, jobs.c.priority == priority) for priority in _PRIORITIES]
_next = sa.select(_earliest(slots.c.frees_at), _earliest(schedules.c.next_at), *_by_priority)
_due = (
    sa.select(jobs.c.id, sa.func.length(jobs.c.body))
    .where(jobs.c.priority == sa.bindparam("rank"), jobs.c.due_at <= sa.bindparam("now"))
    .order_by(jobs.c.due_at)
    .limit(sa.bindparam("most"))
)
_unset = jobs.update().where(among(jobs.c.id)).values(due_at=None)


def next_due(connection: sa.Connection) -> float:
    return min((t for t in connection.execute(_next).one() if t is not None), default=math.inf)


def do_due(turn: UnitOfWork, missed_before: float) -> None:
    slot, tick, *by_priority = (
        t is not None and t <= turn.now for t in turn.connection.execute(_next).one()
    )
    found: list[sa.Row[str, int]] = []
    for priority, is_due in zip(_PRIORITIES, by_priority, strict=True):
        if is_due and len(found) < _CHUNK:
            wanted = {"rank": priority, "now": turn.now, "most": _CHUNK - len(found)}
            found += turn.connection.execute(_due, wanted).all()
    rows = release.load(turn, release.within_memory(found))
    ended = [row.id for row in rows if State(row.state).is_final]
    each(turn.connection, _unset, ended)
    turn.ended_jobs += ended
    release.advance(turn, [row for row in rows if not State(row.state).is_final])
    if slot:
        limits.free_lapsed(turn)
    if tick:
        ticking.fire_due(turn, missed_before)


def move(turn: UnitOfWork, params: MoveJob) -> str:
    if (params.run_at is None) == (params.delay is None):
        raise RequestFailed("give run_at or delay")
    if (found := reading.find(turn.connection, params)) is None:
        raise JobNotFound(f"there is no job {params.id or params.key!r}")
    if found.state != State.SCHEDULED:
        raise RequestFailed(
            f"job {found.id!r} is {found.state}, and only a scheduled one can be moved", "conflict"
        )
    (row,) = release.load(turn, [found.id])
    try:
        row.run_at = (
            read_time(params.run_at, "run_at").timestamp()
            if params.run_at
            else turn.now + max(params.delay or 0, 0)
        )
    except ValueError as error:
        raise RequestFailed(str(error)) from None
    release.advance(turn, [row])
    return row.id
