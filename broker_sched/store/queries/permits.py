"""The permits that attempts hold (table `slots`), and the wait queues for them (table `lines`)."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from broker_sched.model.limits import Permit
from broker_sched.model.priority import Priority
from broker_sched.store.queries.jobs import SIZE
from broker_sched.store.rows import PendingJob
from broker_sched.store.schema import jobs, lines, slots
from broker_sched.store.sql import (
    BulkInsert,
    Connection,
    Row,
    columns,
    in_chunk,
    overwrite,
    run_in_chunks,
    skip_existing,
)

_PRIMARY_KEY = ("job_id", "generation", "attempt", "key")

_take = BulkInsert(slots, on_conflict=skip_existing)
_count = sa.select(sa.func.count()).where(slots.c.key == sa.bindparam("limit"))
_held = slots.select().where(in_chunk(slots.c.job_id))
_untimed = _held.where(slots.c.frees_at.is_(None))
_this_permit = [slots.c[name] == sa.bindparam(f"its_{name}") for name in _PRIMARY_KEY]
_free = slots.delete().where(*_this_permit)
_free_at = slots.update().where(*_this_permit).values(frees_at=sa.bindparam("moment"))


def take(connection: Connection, attempts: Sequence[PendingJob], needed: Sequence[Permit]) -> None:
    """Gives each attempt one of each permit."""
    rows = [
        (job.id, job.generation, job.attempt, permit.key, permit.period, None)
        for job in attempts
        for permit in needed
    ]
    _take.run(connection, rows)


def count_taken(connection: Connection, limit_key: str) -> int:
    return connection.scalar(_count, {"limit": limit_key}) or 0


def holding_attempts(connection: Connection, ids: Collection[str]) -> set[tuple[str, int, int]]:
    """The id, generation and attempt of each attempt of these jobs that holds a permit."""
    return {(p.job_id, p.generation, p.attempt) for p in run_in_chunks(connection, _held, ids)}


def held_without_timer(connection: Connection, ids: Collection[str]) -> list[Row]:
    """The permits of these jobs that will not free by themselves."""
    return run_in_chunks(connection, _untimed, ids)


def free(connection: Connection, permits: Sequence[Row]) -> None:
    if permits:
        connection.execute(_free, [_identify(permit) for permit in permits])


def free_at(connection: Connection, timed: Sequence[tuple[Row, float]]) -> None:
    """Sets the time at which each permit frees."""
    if timed:
        connection.execute(_free_at, [_identify(permit) | {"moment": at} for permit, at in timed])


def free_due(connection: Connection, now: float, most: int) -> set[str]:
    """Frees some permits whose period is over, and returns the keys of their limits."""
    key = columns(slots, *_PRIMARY_KEY)
    due = sa.select(*key).where(slots.c.frees_at <= now).order_by(slots.c.frees_at).limit(most)
    found = connection.execute(due.with_for_update(skip_locked=True)).all()
    free(connection, found)
    return {permit.key for permit in found}


def _identify(permit: Row) -> dict[str, Any]:
    return {f"its_{name}": getattr(permit, name) for name in _PRIMARY_KEY}


class Position(NamedTuple):
    """Where a job stands among those that wait. The lowest goes first."""

    negated_priority: int
    seq: int


class WaitQueue(NamedTuple):
    name: str
    limit_key: str
    """The limit at which it waits. It may need others too."""
    head: Position
    """The position of its first job. With a fair key, it moves to the back once it is served."""
    needs: bytes


_first_two = (
    lines.select()
    .where(lines.c.blocked_on == sa.bindparam("limit"))
    .order_by(lines.c.rank, lines.c.seq)
    .limit(2)
)
_place = sa.select(lines.c.seq).where(lines.c.name == sa.bindparam("wait_queue"))
_last_place = sa.select(sa.func.max(lines.c.seq)).where(
    lines.c.blocked_on == sa.bindparam("limit"), lines.c.rank == sa.bindparam("its_rank")
)
_save_queue = BulkInsert(lines, on_conflict=overwrite("blocked_on", "rank", "seq"))
_remove_queue = lines.delete().where(lines.c.name == sa.bindparam("wait_queue"))
_is_in_queue = jobs.c.blocked_on == sa.bindparam("wait_queue")
_next_priority = sa.select(sa.func.max(jobs.c.priority)).where(
    _is_in_queue, jobs.c.priority < sa.bindparam("below")
)
_next_jobs = (
    sa.select(*columns(jobs, "seq", "id"), SIZE)
    .where(_is_in_queue, jobs.c.priority == sa.bindparam("its_priority"))
    .where(jobs.c.seq > sa.bindparam("after"))
    .order_by(jobs.c.seq)
    .limit(sa.bindparam("most"))
)


def first_two_wait_queues(connection: Connection, limit_key: str) -> list[WaitQueue]:
    return [
        WaitQueue(row.name, row.blocked_on, Position(row.rank, row.seq), row.needs)
        for row in connection.execute(_first_two, {"limit": limit_key})
    ]


def place_of(connection: Connection, name: str) -> int:
    """The `seq` in a wait queue's position, or 0 if it has no row."""
    return connection.scalar(_place, {"wait_queue": name}) or 0


def last_place(connection: Connection, limit_key: str, negated_priority: int) -> int:
    """The highest `seq` in the positions of the wait queues at a limit and a priority."""
    return connection.scalar(_last_place, {"limit": limit_key, "its_rank": negated_priority}) or 0


def save_wait_queue(connection: Connection, queue: WaitQueue) -> None:
    _save_queue.run(connection, [(queue.name, queue.limit_key, *queue.head, queue.needs)])


def remove_wait_queue(connection: Connection, name: str) -> None:
    connection.execute(_remove_queue, {"wait_queue": name})


def waiting_jobs(connection: Connection, name: str) -> Iterator[tuple[Position, Row]]:
    """The jobs of a wait queue in order. Pages start small, since mostly one permit is free."""
    priority, page_size = Priority.CRITICAL + 1, 4
    while True:
        priority = connection.scalar(_next_priority, {"wait_queue": name, "below": priority})
        if priority is None:
            return
        wanted = {"wait_queue": name, "its_priority": priority, "after": 0}
        while rows := connection.execute(_next_jobs, wanted | {"most": page_size}).all():
            for row in rows:
                yield Position(-priority, row.seq), row
            wanted["after"] = rows[-1].seq
            page_size = min(page_size * 4, 1000)
