"""Gives the permits of limits to the jobs that wait for them.

A job takes all of its permits or none, so jobs cannot deadlock. Jobs that need the same permits
share one wait queue, which waits at whichever limit stops it. When a permit frees, only the first
job of each wait queue at that limit has to be compared.

Each fair key has a wait queue of its own, which goes to the back after each job. So tenants take
turns at a limit too.

Anybody may free a permit or join a wait queue. To take permits, or to move a wait queue, a
transaction must have locked all the limits that the wait queue needs.
"""

import functools
import logging
from collections.abc import Iterator, Sequence

import msgspec

from broker_sched.engine import release
from broker_sched.engine.isolation import isolate
from broker_sched.engine.release import FAIR
from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model import codec
from broker_sched.model.continuation import JOB, LIMIT, Continuation, Kind, subject
from broker_sched.model.limits import Limit, Permit, as_changed, name_in, read_permits
from broker_sched.model.transitions import SCHEDULE, WAKE
from broker_sched.store.queries import jobs, limits, permits, set_aside
from broker_sched.store.queries.permits import Position, WaitQueue
from broker_sched.store.sql import Row, chunks

log = logging.getLogger("broker_sched.server")

_MOST_PLACED = 25
_ROWS_PER_WAIT_QUEUE = 10

_read_wait_queues = msgspec.json.Decoder(list[tuple[str, bytes]]).decode


def take_changes(work: UnitOfWork) -> list[Continuation]:
    """A continuation for each limit that this unit of work has changed so far."""
    changed, work.changed_limits = work.changed_limits, {}
    return [
        Continuation(subject=subject(LIMIT, key), kind=Kind.GRANT_PERMITS, data=codec.encode(part))
        # Those with new jobs come first, since these may outrank the jobs that wait elsewhere.
        for key, wait_queues in sorted(changed.items(), key=lambda item: not item[1])
        for part in list(chunks(wait_queues.items(), _MOST_PLACED)) or [[]]
    ]


def grant(work: UnitOfWork, continuation: Continuation) -> None:
    """Serves the wait queues at one limit until it is full, or the budget is spent."""
    limit_key = continuation.name
    # A new job may be its wait queue's first, so that queue starts over at its first limit.
    for name, needs in _read_wait_queues(continuation.data):
        work.budget.spend(_ROWS_PER_WAIT_QUEUE)
        if first := next(permits.waiting_jobs(work.connection, name), None):
            head = first[0]
            if name.startswith(FAIR):  # A new job does not bring its turn forward.
                head = head._replace(seq=max(head.seq, permits.place_of(work.connection, name)))
            permits.save_wait_queue(work.connection, WaitQueue(name, limit_key, head, needs))

    taken: dict[str, int] = {}
    changes: dict[str, Limit | None] = {}
    while queues := permits.first_two_wait_queues(work.connection, limit_key):
        if taken and work.budget.is_spent:  # Not before the first, so that it makes progress.
            work.todo.append(continuation.then(data=b"[]"))
            return
        queue = queues[0]
        needed = _in_force(work, queue.needs, changes)
        subjects = {subject(LIMIT, permit.key) for permit in needed}
        if work.try_to_lock(subjects) != subjects:
            work.require_exclusive()  # Or two servers could keep each other out for good.
        free = {}
        for permit in needed:
            if permit.key not in taken:
                taken[permit.key] = permits.count_taken(work.connection, permit.key)
            free[permit.key] = permit.count - taken[permit.key]
        if free[limit_key] <= 0:
            return
        tightest = min(free, key=free.__getitem__)
        if free[tightest] <= 0:  # Another limit stops this wait queue, so it waits there now.
            permits.save_wait_queue(work.connection, queue._replace(limit_key=tightest))
        else:
            runner_up = queues[1].head if len(queues) > 1 else None
            room = min(free[tightest], work.budget.slice_rows)
            granted = _serve(work, queue, needed, room, runner_up)
            for key in free:
                taken[key] += granted
        work.budget.spend(_ROWS_PER_WAIT_QUEUE)


def _in_force(work: UnitOfWork, needs: bytes, changes: dict[str, Limit | None]) -> list[Permit]:
    """The permits that a wait queue needs, as operators have changed them. `changes` is a cache."""
    declared = read_permits(needs)
    if unknown := {name_in(permit.key) for permit in declared} - changes.keys():
        changes |= dict.fromkeys(unknown) | limits.changes(work.connection, unknown)
    return [as_changed(permit, changes[name_in(permit.key)]) for permit in declared]


def _serve(
    work: UnitOfWork, queue: WaitQueue, needed: list[Permit], room: int, runner_up: Position | None
) -> int:
    """Releases up to `room` jobs that come before `runner_up`, and returns how many."""
    chosen: list[str] = []
    size = 0
    for position, row in _in_order(work, queue):
        is_full = len(chosen) == room or size > work.budget.slice_bytes
        if is_full or (runner_up is not None and position > runner_up):
            permits.save_wait_queue(work.connection, queue._replace(head=position))
            break
        chosen.append(row.id)
        size += row.size
    else:
        permits.remove_wait_queue(work.connection, queue.name)
    released: list[str] = []
    isolate(
        work,
        chosen,
        lambda some: released.extend(_release(work, queue, needed, some)),
        lambda job_id, cause: set_job_aside(work, job_id, cause),
    )
    return len(released)


def _in_order(work: UnitOfWork, queue: WaitQueue) -> Iterator[tuple[Position, Row]]:
    """The jobs of a wait queue. With a fair key, all but the first come after the other queues."""
    waiting = permits.waiting_jobs(work.connection, queue.name)
    if not queue.name.startswith(FAIR):
        yield from waiting
        return
    last_place = functools.cache(
        functools.partial(permits.last_place, work.connection, queue.limit_key)
    )
    for index, (position, row) in enumerate(waiting):
        seq = last_place(position.negated_priority) + 1 if index else queue.head.seq
        yield position._replace(seq=seq), row


def _release(
    work: UnitOfWork, queue: WaitQueue, needed: list[Permit], ids: Sequence[str]
) -> list[str]:
    # Another server's clock may have let one expire meanwhile.
    granted = [job for job in jobs.load(work.connection, ids) if job.blocked_on == queue.name]
    permits.take(work.connection, granted, needed)
    for job in granted:
        job.has_permits = job.is_unchanged = True
    apply(work, WAKE, granted)
    return [job.id for job in granted]


def set_job_aside(work: UnitOfWork, job_id: str, cause: str) -> None:
    """Takes a job out of its wait queue. It is then scheduled for no time, until it is retried."""
    log.error("job %r cannot be released, and is set aside: %s", job_id, cause)
    (job,) = jobs.load(work.connection, [job_id])
    job.blocked_on = job.turn = None
    release.give_back_permits(work, [job])
    apply(work, SCHEDULE, [job])
    set_aside.add(work.connection, subject(JOB, job_id), cause)
