"""Tries again, or gives up, what was set aside."""

from broker_sched.engine import bulk, cancel
from broker_sched.engine.schedules import definitions
from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model.continuation import JOB, RUN, SCHEDULE
from broker_sched.model.job import identify
from broker_sched.model.outcome import CANCELLED
from broker_sched.model.rank import has_ended
from broker_sched.model.states import State
from broker_sched.model.transitions import CANCEL
from broker_sched.protocol.headers import read_job_headers
from broker_sched.protocol.message import Message
from broker_sched.protocol.requests import Filter, PickJob
from broker_sched.store.queries import continuations, jobs, runs, schedules, set_aside, timers


def retry(work: UnitOfWork, its_id: str) -> bool:
    """Lets anything but a received message go on. If it fails again, it is set aside again."""
    if (row := set_aside.get(work.connection, its_id)) is None:
        return False
    set_aside.remove(work.connection, its_id)
    work.has_left_work = True
    kind, _, name = its_id.partition(" ")
    if kind == set_aside.UNSENT:
        _send_again(work, set_aside.message_of(row))
    elif kind == JOB:
        timers.wake_if_not_held(work.connection, name, work.wake_clock_at(work.now))
    elif kind == SCHEDULE and schedules.get_many(work.connection, [name]):
        definitions.set_paused(work, name, is_paused=False)
    return True


def _send_again(work: UnitOfWork, message: Message) -> None:
    """Sends a message, unless it is that of a job which has moved on and lost its permits."""
    job = None
    if message.exchange == work.names.route:
        job_id, _, _ = identify(message.body, message.properties.get("message_id"))
        job = jobs.find(work.connection, PickJob(job_id)) if job_id else None
    sent = read_job_headers(message.properties.get("headers"))
    if job is None or (job.generation == sent.generation and not has_ended(job.phase)):
        work.messages.append(message)
    elif job.generation == sent.generation:  # The rescuer has ended it as lost.
        bulk.replay_chunk(work, Filter(ids=[job.id]), State.FAILED, None)


def discard(work: UnitOfWork, its_id: str) -> bool:
    """Drops a message, or cancels a job or run. A schedule stays paused."""
    if set_aside.get(work.connection, its_id) is None:
        return False
    set_aside.remove(work.connection, its_id)
    kind, _, name = its_id.partition(" ")
    run = runs.find(work.connection, name) if kind == RUN else None
    if kind != RUN or run is not None:  # What is left of a removed run must still go.
        continuations.remove_all(work.connection, its_id)
    if kind == JOB:
        apply(work, CANCEL, [name], CANCELLED)
    elif run is not None and run.state == State.RUNNING:
        runs.update(work.connection, name, unprepared=0, verdict=str(State.SUCCEEDED))
        cancel.cancel_run(work, name)
    return True
