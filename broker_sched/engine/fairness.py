"""Releases the jobs that wait for their turn, as far as their queue has room.

Whatever may make room has the queue looked at: a new job, the end of an attempt, and each heartbeat
of the queue's workers. So after a crash, the next heartbeat moves the queue on.
"""

from collections.abc import Collection, Sequence

from broker_sched.engine.isolation import isolate
from broker_sched.engine.limits import set_job_aside
from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model.continuation import QUEUE, Continuation, Kind, subject
from broker_sched.model.fairness import Pace
from broker_sched.model.priority import Priority
from broker_sched.model.states import State
from broker_sched.model.transitions import WAKE
from broker_sched.store.queries import jobs, permits, turns, workers
from broker_sched.store.sql import ids_within

_RECOUNT_SECONDS = 1
_RECOUNT = b"recount"


def take_changes(work: UnitOfWork) -> list[Continuation]:
    """A continuation for each queue that this unit of work may have made room in so far."""
    changed, work.changed_queues = work.changed_queues, set()
    return _looks_at(work, changed)


def note_changed_fleet(work: UnitOfWork, queues: Collection[str]) -> None:
    """Has the slots of these queues counted again, since a worker has come or gone."""
    work.todo += [each.then(data=_RECOUNT) for each in _looks_at(work, queues)]


def _looks_at(work: UnitOfWork, queues: Collection[str]) -> list[Continuation]:
    return [
        Continuation(subject=subject(QUEUE, queue), kind=Kind.GIVE_TURNS)
        for queue in turns.queues_in_use(work.connection, queues)
    ]


def give_turns(work: UnitOfWork, continuation: Continuation) -> None:
    """Fills one queue up to its window. Jobs of a lower priority take no room from a higher."""
    connection, queue = work.connection, continuation.name
    in_flight = turns.in_flight(connection, queue)
    pace = turns.pace(connection, queue).seen(sum(in_flight.values()), work.now)
    priority = turns.next_priority(connection, queue, below=Priority.CRITICAL + 1)
    is_stale = priority is not None and abs(work.now - pace.counted_at) > _RECOUNT_SECONDS
    if is_stale or continuation.data == _RECOUNT:
        pace = _with_slots_counted(work, pace)

    while priority is not None:
        room = pace.window - sum(count for at, count in in_flight.items() if at >= priority)
        if room <= 0:
            break
        most = min(room, work.budget.slice_rows)
        rows = turns.next_jobs(connection, queue, priority, most)
        ids = ids_within(rows, work.budget.slice_bytes)
        isolate(
            work,
            ids,
            lambda some: _release(work, some),
            lambda job_id, cause: set_job_aside(work, job_id, cause),
        )
        in_flight[priority] = in_flight.get(priority, 0) + len(ids)
        if len(ids) == len(rows) < most:
            priority = turns.next_priority(connection, queue, below=priority)
        elif len(ids) < room and work.budget.is_spent:
            work.todo.append(continuation.then(data=b""))
            break
    turns.save_pace(connection, pace._replace(in_flight=sum(in_flight.values())))


def _with_slots_counted(work: UnitOfWork, pace: Pace) -> Pace:
    fleet = workers.live(work.connection, work.now)
    slots = sum(beat.slots for beat in fleet if pace.queue in beat.queues)
    return pace._replace(slots=slots, counted_at=work.now)


def _release(work: UnitOfWork, ids: Sequence[str]) -> None:
    # Another server's clock may have let one expire meanwhile.
    loaded = jobs.load(work.connection, ids)
    chosen = [job for job in loaded if job.state is State.WAITING and job.turn is not None]
    holders = permits.holding_attempts(work.connection, [job.id for job in chosen if job.needs])
    for job in chosen:
        job.has_turn = job.is_unchanged = True
        job.has_permits = (job.id, job.generation, job.attempt) in holders
    apply(work, WAKE, chosen)
