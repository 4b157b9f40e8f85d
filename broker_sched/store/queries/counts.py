"""Counts over many jobs. Each says first, cheaply, whether it is quick."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import sqlalchemy as sa

from broker_sched.model.states import State
from broker_sched.model.times import moment
from broker_sched.protocol.requests import DeadGroup
from broker_sched.store.queries.job_status import read_error
from broker_sched.store.schema import jobs
from broker_sched.store.sql import among, each

T = TypeVar("T")

_MOST_GROUPS = 500
_is_unfinished = jobs.c.state.in_([str(state) for state in State if not state.is_final])
_is_dead = jobs.c.state == str(State.FAILED)


@dataclass(frozen=True)
class Count(Generic[T]):
    read: Callable[[sa.Connection], T]
    over: sa.ColumnElement[bool]
    quick_up_to: int

    def is_quick(self, connection: sa.Connection) -> bool:
        beyond = sa.select(jobs.c.state).where(self.over).offset(self.quick_up_to).limit(1)
        return connection.scalar(beyond) is None


def _by_state(connection: sa.Connection) -> dict[str, int]:
    query = sa.select(jobs.c.state, sa.func.count()).group_by(jobs.c.state)
    return dict.fromkeys(map(str, State), 0) | dict(connection.execute(query).all())


def _by_queue(connection: sa.Connection) -> dict[str, dict[str, int]]:
    found: dict[str, dict[str, int]] = {}
    query = sa.select(jobs.c.queue, jobs.c.state, sa.func.count()).where(_is_unfinished)
    for queue, state, count in connection.execute(query.group_by(jobs.c.queue, jobs.c.state)):
        found.setdefault(queue, {})[state] = count
    return found


def _dead_groups(connection: sa.Connection) -> list[DeadGroup]:
    """The largest first."""
    kind, times = (jobs.c.task, jobs.c.error_type, jobs.c.reason), jobs.c.finished_at
    figures = sa.func.count(), sa.func.min(times), sa.func.max(times), sa.func.max(jobs.c.seq)
    query = sa.select(*kind, *figures).where(_is_dead).group_by(*kind)
    rows = connection.execute(query.order_by(sa.func.count().desc()).limit(_MOST_GROUPS)).all()
    examples = sa.select(jobs.c.seq, jobs.c.id, jobs.c.error).where(among(jobs.c.seq))
    latest = {row.seq: row for row in each(connection, examples, [row[-1] for row in rows])}
    return [
        DeadGroup(
            *(task, error_type, reason, count, moment(first or 0), moment(last or 0)),
            *(latest[seq].id, latest[seq].error and read_error(latest[seq].error).message),
        )
        for task, error_type, reason, count, first, last, seq in rows
    ]


BY_STATE = Count(_by_state, jobs.c.state.in_([str(state) for state in State]), 50_000)
BY_QUEUE = Count(_by_queue, _is_unfinished, 20_000)
DEAD_GROUPS = Count(_dead_groups, _is_dead, 20_000)
