"""Gives the permits of limits to the jobs that wait for them.

A job takes all of its permits or none, so jobs cannot deadlock. Jobs that need the same permits
share one wait queue, which waits at whichever limit stops it. When a permit frees, only the first
job of each wait queue at that limit has to be compared.
"""

from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model.limits import read_permits
from broker_sched.model.transitions import WAKE
from broker_sched.store.queries import jobs, permits
from broker_sched.store.queries.permits import Position, WaitQueue
from broker_sched.store.sql import Row

_MOST_AT_ONCE = 500


def grant(work: UnitOfWork) -> None:
    """Releases the jobs for which this unit of work has made room."""
    _place_changed_wait_queues(work)
    taken: dict[str, int] = {}
    while work.changed_limits:
        _grant_limit(work, work.changed_limits.pop(), taken)


def _place_changed_wait_queues(work: UnitOfWork) -> None:
    """A new job may be its wait queue's first, so that queue starts over at its first limit."""
    for name, needs in work.changed_wait_queues.items():
        if first := next(permits.waiting_jobs(work.connection, name), None):
            head, _ = first
            limit_key = read_permits(needs)[0].key
            permits.save_wait_queue(work.connection, WaitQueue(name, limit_key, head, needs))
            work.changed_limits.add(limit_key)
    work.changed_wait_queues.clear()


def _grant_limit(work: UnitOfWork, limit_key: str, taken: dict[str, int]) -> None:
    """Serves the wait queues at one limit until it is full. `taken` caches the permits in use."""
    while queues := permits.first_two_wait_queues(work.connection, limit_key):
        queue = queues[0]
        free = {}
        for permit in read_permits(queue.needs):
            if permit.key not in taken:
                taken[permit.key] = permits.count_taken(work.connection, permit.key)
            free[permit.key] = permit.count - taken[permit.key]
        if free[limit_key] <= 0:
            return
        tightest = min(free, key=free.__getitem__)
        if free[tightest] <= 0:  # Another limit stops this wait queue, so it waits there now.
            permits.save_wait_queue(work.connection, queue._replace(limit_key=tightest))
            continue
        runner_up = queues[1].head if len(queues) > 1 else None
        granted = _serve(work, queue, min(free[tightest], _MOST_AT_ONCE), runner_up)
        for key in free:
            taken[key] += granted


def _serve(work: UnitOfWork, queue: WaitQueue, room: int, runner_up: Position | None) -> int:
    """Releases up to `room` jobs that come before `runner_up`, and returns how many."""
    chosen: list[Row] = []
    for position, row in permits.waiting_jobs(work.connection, queue.name):
        if len(chosen) == room or (runner_up is not None and position > runner_up):
            permits.save_wait_queue(work.connection, queue._replace(head=position))
            break
        chosen.append(row)
    else:
        permits.remove_wait_queue(work.connection, queue.name)
    permits.take(work.connection, chosen, read_permits(queue.needs))
    granted = jobs.load(work.connection, [row.id for row in chosen])
    for job in granted:
        job.has_permits = True
    apply(work, WAKE, granted)
    return len(granted)
