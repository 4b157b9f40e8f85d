"""The one path from a row to a message: what a job still waits for, and how it is then sent.

A new kind of waiting is a new case in `next_transition`. See "Adding a kind of waiting" in
docs/architecture.md.
"""

import functools
import hashlib
from collections.abc import Sequence

from broker_sched.amqp.forwarding import forwarded, unpack_properties
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model.job import for_workers, identify, without_expiry
from broker_sched.model.limits import name_in, read_permits
from broker_sched.model.rank import PHASE_UNRELEASED, phase_of_restart, restarts_in
from broker_sched.model.transitions import (
    AWAIT_PERMITS,
    AWAIT_TURN,
    EXPIRE,
    RELEASE,
    SCHEDULE,
    SUSPEND,
    Transition,
)
from broker_sched.protocol import message as messages
from broker_sched.protocol.events import Event, reply_body
from broker_sched.protocol.headers import TRACEPARENT, JobHeaders, read_job_headers
from broker_sched.protocol.message import Message
from broker_sched.store.queries import permits, turns
from broker_sched.store.rows import PendingJob

FAIR = "fair "
"""How the name of a wait queue for permits begins, if its jobs have a fair key."""


def next_transition(job: PendingJob, now: float) -> Transition:
    """Where a job goes next. Each case before the last is one reason not to send it yet.

    A step, item or tick that is on hold comes here only once its run or schedule wakes it.
    """
    if job.suspension:
        return SUSPEND
    if job.has_turn or (job.has_permits and job.fair_key is None):  # Nothing else comes after.
        return RELEASE
    if job.expires_at is not None and job.expires_at <= now:
        return EXPIRE
    if job.run_at is not None and job.run_at > now:
        return SCHEDULE
    if job.needs and not job.has_permits:
        return AWAIT_PERMITS
    if job.fair_key is not None:
        return AWAIT_TURN
    return RELEASE


def prepare(job: PendingJob) -> None:
    """Clears what an advancing job waited for so far, and ranks it above its own copy."""
    job.due_at = job.blocked_on = None
    if not job.has_turn:
        job.turn = None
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
    if job.fair_key is None:
        job.blocked_on = _digest(job.needs)
    else:
        job.blocked_on = FAIR + _digest(job.needs + job.fair_key.encode())
    note_wait_queue(work, job.blocked_on, job.needs)


def note_wait_queue(work: UnitOfWork, name: str, needs: bytes) -> None:
    """Has a wait queue looked at again, beginning with its first limit."""
    work.note_changed_limit(read_permits(needs)[0].key)[name] = needs


def draw_turns(work: UnitOfWork, jobs: Sequence[PendingJob]) -> None:
    """Numbers jobs so that each fair key has one in every round. `fairness.give_turns` wakes them.

    Rounds are two apart. A key with no waiting job comes between the present round and the next, so
    it hardly waits, and still cannot starve the others.

    A key's jobs with limits are numbered apart from its others. Behind those, they would hold
    permits that other keys need.
    """
    for job in jobs:
        limits = (
            sorted({name_in(each.key) for each in read_permits(job.needs)}) if job.needs else []
        )
        job.blocked_on = "turn " + _digest(
            f"{job.queue} {job.priority} {limits} {job.fair_key}".encode()
        )
    last = turns.last_turns(work.connection, {str(job.blocked_on) for job in jobs})
    first_turn = functools.cache(functools.partial(turns.first_turn, work.connection))
    for job in jobs:
        name = str(job.blocked_on)
        job.turn = last[name] = (
            last[name] + 2 if name in last else first_turn(job.queue, job.priority) + 1
        )
        work.changed_queues.add(job.queue)


def give_back_permits(work: UnitOfWork, jobs: Sequence[PendingJob]) -> None:
    """Frees the permits with which these attempts were waiting for their turn, if they have any."""
    attempts = {(job.id, job.generation, job.attempt) for job in jobs}
    held = permits.held_without_timer(work.connection, [job.id for job in jobs])
    held = [
        permit for permit in held if (permit.job_id, permit.generation, permit.attempt) in attempts
    ]
    permits.free(work.connection, held)
    for permit in held:
        work.note_changed_limit(permit.key)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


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
        unknown_ms=earlier.unknown_ms if earlier.generation == job.generation else 0,
        spared=min(earlier.spared, job.attempt - 1),  # A replay starts afresh.
        unbatched=earlier.unbatched if job.attempt > 1 else 0,
        fair=int(job.fair_key is not None),
        turn=int(job.has_turn),
        has_started=int(job.suspension is not None),
        shard=job.shard or "",
    ).to_amqp()
    body = for_workers(job.body or b"")
    if job.suspension is not None:  # A worker that lacks the function would let it expire.
        body = without_expiry(body)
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
