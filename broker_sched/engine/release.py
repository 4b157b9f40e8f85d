"""The one path from a row to a message: what a job still waits for, and how it is then sent.

A new kind of waiting is a new case in `next_transition`. See "Adding a kind of waiting" in
docs/architecture.md.
"""

import hashlib

from broker_sched.amqp.forwarding import forwarded, unpack_properties
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model.job import identify
from broker_sched.model.limits import read_permits
from broker_sched.model.rank import PHASE_UNRELEASED, phase_of_restart, restarts_in
from broker_sched.model.transitions import AWAIT_PERMITS, EXPIRE, RELEASE, SCHEDULE, Transition
from broker_sched.protocol import message as messages
from broker_sched.protocol.events import Event, reply_body
from broker_sched.protocol.headers import TRACEPARENT, JobHeaders, read_job_headers
from broker_sched.protocol.message import Message
from broker_sched.store.rows import PendingJob


def next_transition(job: PendingJob, now: float) -> Transition:
    """Where a job goes next. Each case before the last is one reason not to send it yet.

    A step, item or tick that is on hold comes here only once its run or schedule wakes it.
    """
    if job.has_permits:  # Permits come last, and only a worker's report frees them again.
        return RELEASE
    if job.expires_at is not None and job.expires_at <= now:
        return EXPIRE
    if job.run_at is not None and job.run_at > now:
        return SCHEDULE
    if job.needs:
        return AWAIT_PERMITS
    return RELEASE


def prepare(job: PendingJob) -> None:
    """Clears what an advancing job waited for so far, and ranks it above its own copy."""
    job.due_at = job.blocked_on = None
    if job.phase == PHASE_UNRELEASED:
        job.phase = phase_of_restart(1)


def set_timer(work: UnitOfWork, job: PendingJob) -> None:
    """Has the clock wake the job at its time or at its expiry, whichever comes first."""
    times = [time for time in (job.run_at, job.expires_at) if time is not None and time > work.now]
    if times:
        job.due_at = work.wake_clock_at(min(times))


def join_wait_queue(work: UnitOfWork, job: PendingJob) -> None:
    """Puts the job with those that need the same permits. `limits.grant` wakes it."""
    assert job.needs is not None
    job.blocked_on = hashlib.sha256(job.needs).hexdigest()[:32]
    note_wait_queue(work, job.blocked_on, job.needs)


def note_wait_queue(work: UnitOfWork, name: str, needs: bytes) -> None:
    """Has a wait queue looked at again, beginning with its first limit."""
    work.note_changed_limit(read_permits(needs)[0].key)[name] = needs


def job_message(work: UnitOfWork, job: PendingJob) -> Message:
    """The job's message. It goes straight to the router, since the store needs no copy."""
    original = None if job.properties is None else unpack_properties(job.properties)
    earlier = read_job_headers(None if original is None else original.headers)
    headers = JobHeaders(
        generation=job.generation,
        attempt=job.attempt,
        restarts=restarts_in(job.phase),
        suspect=earlier.suspect,
        admitted=1,
        granted=int(job.has_permits),
        tick_ms=round((job.tick or 0) * 1000),
        ready_ms=int(work.now * 1000),
        run=job.run_id or "",
        links=earlier.links,
    ).to_amqp()
    body = job.body or b""
    message = messages.persistent(work.names.route, job.queue.encode()[:255], body, headers=headers)
    if original is not None:
        message.properties = forwarded(original, headers)
    if job.traceparent is not None:
        message.properties["headers"].setdefault(TRACEPARENT, job.traceparent)
    id_in_message, _, _ = identify(body, message.properties.get("message_id"))
    if id_in_message != job.id:
        message.properties["message_id"] = job.id
    message.properties["priority"] = job.priority
    return message


def reply(work: UnitOfWork, event: Event, properties: bytes | None) -> None:
    """Sends a job's final state to the `reply_to` in these stored properties, if they have one."""
    if not properties:
        return
    request = unpack_properties(properties)
    if request.reply_to:
        body = reply_body(event)
        work.messages.append(messages.reply(request.reply_to, request.correlation_id, body))
