"""The worker's decisions about a job, as pure functions.

They read a delivery and return a value. None of them does I/O, reads the clock, logs or changes
its arguments. Within each function the first check that applies wins, so their order matters.

- `on_arrival` and then `on_runnable` say what to do with a delivery. `lifecycle.py` does it.
- `on_outcome` says how an attempt ends. `settle.py` publishes that.
"""

import enum
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from broker_sched.amqp import ladder
from broker_sched.model.errors import InvalidJob, nearest
from broker_sched.model.job import needs_admission
from broker_sched.model.limits import Permit
from broker_sched.model.outcome import Outcome, failure
from broker_sched.model.states import RETRIED_REASONS, Reason
from broker_sched.protocol.headers import JobHeaders
from broker_sched.worker.delivery import Delivery

# A job's suspect count is how often a worker died while it held the job. The higher the count,
# the further the job is kept from others.
ISOLATE_FROM = 2
"""From this count on, a job runs in a child process, where a crash harms no other job."""
RUN_ALONE_FROM = 3
"""A worker died even so, as under an out-of-memory killer. Now it holds no other job meanwhile."""
REFUSE_FROM = 6
"""Workers kept dying while the job ran alone, so the job is the cause."""

_CLOCK_TOLERANCE = 0.1
_SHORTEST_UNKNOWN_WAIT_MS = 1_000
_LONGEST_UNKNOWN_WAIT_MS = 10_000


# What to do with a delivery


class Start(msgspec.Struct, frozen=True):
    """Run the job when a slot is free."""

    isolated: bool = False
    """Whether it runs in a child process, though its task names a thread or a coroutine."""
    alone: bool = False
    """Whether the worker first gets rid of every other job."""


class PassToServer(msgspec.Struct, frozen=True):
    """Send the job to the server, which releases it when it may run."""

    permits: list[Permit]
    """The permits that the server must grant first."""
    fair_key: str = ""
    """The value by which the job takes turns, unless the server has it already."""


class HandBack(msgspec.Struct, frozen=True):
    """Put the job into its queue again, with its restart count raised."""

    is_suspect: bool = True


class WaitLonger(msgspec.Struct, frozen=True):
    """Put a retry that has come before its time into the ladder again."""

    seconds: float


class Refuse(msgspec.Struct, frozen=True):
    """End the attempt with this outcome, without running the job."""

    outcome: Outcome


Decision = Start | PassToServer | HandBack | WaitLonger | Refuse

START = Start()
START_ISOLATED = Start(isolated=True)
START_ALONE = Start(isolated=True, alone=True)


def on_arrival(
    delivery: Delivery, problem: InvalidJob | None, now: float
) -> PassToServer | WaitLonger | Refuse | None:
    """Stops a job that no worker may run now. Returns None if the job is runnable.

    `problem` is why the message is no valid job, if it is not.
    """
    if problem is not None:
        return Refuse(failure(problem.reason, str(problem)))
    job = delivery.job
    task = delivery.task
    assert job is not None
    permits = None
    if task is not None and task.limits and not delivery.job_headers.granted:
        permits = task.permits_for(job, has_started=bool(delivery.job_headers.has_started))

    fair_key, needs_turn = "", False
    if not delivery.job_headers.turn:
        needs_turn = bool(delivery.job_headers.fair)
        if task is not None and task.fair_by and not (needs_turn or delivery.is_from_inbox):
            fair_key, needs_turn = task.fair_key_for(job), True

    if needs_admission(job) and not delivery.job_headers.admitted:
        return PassToServer(permits or [], fair_key)
    if delivery.stretch is not None and delivery.is_anonymous:  # It needs an id that lasts.
        return PassToServer(permits or [], fair_key)
    if outcome := delivery.cancelled_or_expired(now):
        return Refuse(outcome)
    ready_ms = delivery.job_headers.ready_ms
    if ready_ms and (left := ready_ms / 1000 - now) > _CLOCK_TOLERANCE:
        # The broker has cut the wait short. Or a clock is off, which must cost one wait at most.
        wait = min(left, ladder.intended_wait(delivery.properties.headers or {}))
        if wait:
            return WaitLonger(wait)
    if permits or needs_turn:
        return PassToServer(permits or [], fair_key)
    return None


def on_runnable(
    delivery: Delivery, *, is_suspect: bool, known_tasks: Iterable[str]
) -> Start | HandBack | Refuse:
    """Says whether this worker runs a job that `on_arrival` let through, and how.

    `is_suspect` is whether this delivery shows a crash that the job's headers do not count yet.
    """
    if is_suspect:
        return HandBack()
    if delivery.stretch is not None and delivery.is_redelivered:
        return HandBack(is_suspect=False)  # With the same counts it would pass for a duplicate.
    if delivery.task is None:
        assert delivery.job is not None
        name = delivery.job.task
        message = f"no task is named {name!r}{nearest(name, known_tasks)}"
        return Refuse(failure(Reason.UNKNOWN_TASK, message))
    suspect_count = delivery.job_headers.suspect
    if suspect_count >= REFUSE_FROM:
        return Refuse(failure(Reason.CRASHED, "workers kept dying while it ran alone"))
    if suspect_count >= RUN_ALONE_FROM:
        return START_ALONE
    if suspect_count >= ISOLATE_FROM:
        return START_ISOLATED
    return START


# What follows from an outcome


class Ending(enum.Enum):
    """How an attempt ends."""

    SUCCEED = enum.auto()
    RETRY = enum.auto()
    WAIT_FOR_NEWER_WORKER = enum.auto()
    DEAD_LETTER = enum.auto()
    DROP_CANCELLED = enum.auto()
    DROP_EXPIRED = enum.auto()
    DROP_SKIPPED = enum.auto()


def on_outcome(delivery: Delivery, outcome: Outcome, unknown_task_timeout_ms: int) -> Ending:
    """Says how an attempt ends, whether its job ran or was refused."""
    reason = outcome.reason
    # A job that returned a result without ever seeing its cancel has done all of its work.
    if delivery.is_cancelled and (reason is not None or delivery.saw_cancel):
        return Ending.DROP_CANCELLED
    if reason is None:
        return Ending.SUCCEED
    if reason is Reason.CANCELLED:  # A durable function has cleaned up.
        return Ending.DROP_CANCELLED
    if reason is Reason.EXPIRED:
        return Ending.DROP_EXPIRED
    if reason is Reason.NOT_NEEDED:
        return Ending.DROP_SKIPPED
    needs_newer_worker = reason is Reason.UNKNOWN_TASK or outcome.needs_newer_worker
    if needs_newer_worker and delivery.job_headers.unknown_ms < unknown_task_timeout_ms:
        return Ending.WAIT_FOR_NEWER_WORKER
    # Only a job that ran is retried. One that was refused for its crashes has had its chances.
    can_retry = reason in RETRIED_REASONS and delivery.started_at is not None
    has_retry_left = can_retry and delivery.job_headers.attempt <= delivery.max_retries
    if has_retry_left or (can_retry and not outcome.spends_retry):
        return Ending.RETRY
    return Ending.DEAD_LETTER


def headers_for_retry(headers: JobHeaders, outcome: Outcome, retry_at: float) -> JobHeaders:
    """The headers of the next attempt, which has no permits and no turn yet.

    After a crash an isolated job stays isolated. It need not run alone, since the worker survived.
    """
    return replace(
        headers,
        attempt=headers.attempt + 1,
        suspect=min(headers.suspect, ISOLATE_FROM) if outcome.reason is Reason.CRASHED else 0,
        spared=headers.spared + (not outcome.spends_retry),
        restarts=0,
        unknown_ms=0,
        granted=0,
        turn=0,
        gathered=0,
        unbatched=headers.unbatched or int(outcome.is_shared),
        ready_ms=int(retry_at * 1000),
    )


def wait_for_newer_worker_ms(waited_ms: int, timeout_ms: int) -> int:
    """How long a job of an unknown task waits next: as long as it has so far, within bounds."""
    wait_ms = max(waited_ms, _SHORTEST_UNKNOWN_WAIT_MS)
    return min(wait_ms, _LONGEST_UNKNOWN_WAIT_MS, timeout_ms - waited_ms)
