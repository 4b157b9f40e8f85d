"""The jobs that take turns by their fair key, and the pace of their queues."""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from broker_sched.model.fairness import Pace
from broker_sched.model.states import State
from broker_sched.store.queries.jobs import SIZE
from broker_sched.store.schema import fair_queues, jobs
from broker_sched.store.sql import (
    BulkInsert,
    Condition,
    Connection,
    Row,
    look_up_each,
    overwrite,
    state_in,
)

_has_drawn = jobs.c.turn.is_not(None)
_in_queue = (jobs.c.queue == sa.bindparam("its_queue")) & _has_drawn
_waits = _in_queue & (jobs.c.state == str(State.WAITING))
_waits_at_priority = _waits & (jobs.c.priority == sa.bindparam("its_priority"))


def _first(column: sa.Column[Any], *conditions: Condition, highest: bool = False) -> sa.Select[Any]:
    """Not `min` or `max`: for those, PostgreSQL reads a whole backlog that it has not analysed."""
    return (
        sa.select(column).where(*conditions).order_by(column.desc() if highest else column).limit(1)
    )


_first_turn = _first(jobs.c.turn, _waits_at_priority)
_next_priority = _first(
    jobs.c.priority, _waits, jobs.c.priority < sa.bindparam("below"), highest=True
)
_next_jobs = (
    sa.select(jobs.c.id, SIZE)
    .where(_waits_at_priority)
    .order_by(jobs.c.turn, jobs.c.seq)
    .limit(sa.bindparam("most"))
)
_in_flight = (
    sa.select(jobs.c.priority, sa.func.count())
    .where(_in_queue, state_in(jobs.c.state, (State.QUEUED, State.RUNNING)))
    .group_by(jobs.c.priority)
)
_pace = fair_queues.select().where(fair_queues.c.queue == sa.bindparam("its_queue"))
_save_pace = BulkInsert(fair_queues, on_conflict=overwrite(*Pace._fields[1:]))
_last_turns = look_up_each(
    lambda name: _first(jobs.c.turn, jobs.c.blocked_on == name, _has_drawn, highest=True)
)
_any_state = look_up_each(lambda name: _first(jobs.c.state, jobs.c.queue == name, _has_drawn))


def queues_in_use(connection: Connection, queues: Collection[str]) -> list[str]:
    """Those of the queues in which any stored job has drawn a turn."""
    return sorted(_any_state(connection, queues)) if queues else []


def first_turn(connection: Connection, queue: str, priority: int) -> int:
    """The lowest turn that a job waits for, or 0."""
    return connection.scalar(_first_turn, {"its_queue": queue, "its_priority": priority}) or 0


def last_turns(connection: Connection, wait_queues: Collection[str]) -> dict[str, int]:
    """The highest turn in each of these wait queues that has a job."""
    return _last_turns(connection, wait_queues)


def next_priority(connection: Connection, queue: str, below: int) -> int | None:
    """The highest priority under `below` at which a job waits for its turn."""
    found: int | None = connection.scalar(_next_priority, {"its_queue": queue, "below": below})
    return found


def next_jobs(connection: Connection, queue: str, priority: int, most: int) -> Sequence[Row]:
    """The ids and sizes of the jobs whose turns come first."""
    wanted = {"its_queue": queue, "its_priority": priority, "most": most}
    return connection.execute(_next_jobs, wanted).all()


def in_flight(connection: Connection, queue: str) -> dict[int, int]:
    """By priority, how many jobs have had their turn and are queued or running."""
    return dict(connection.execute(_in_flight, {"its_queue": queue}).all())


def pace(connection: Connection, queue: str) -> Pace:
    row = connection.execute(_pace, {"its_queue": queue}).first()
    return Pace(*row) if row else Pace(queue)


def save_pace(connection: Connection, its_pace: Pace) -> None:
    _save_pace.run(connection, [tuple(its_pace)])


def remove_paces_before(connection: Connection, when: float) -> None:
    connection.execute(fair_queues.delete().where(fair_queues.c.at < when))
