"""What follows from a delivery's fate: its event, and the messages that carry the job on."""

import logging
from typing import Any

from msgspec.structs import replace

from broker_sched.amqp import ladder
from broker_sched.amqp.forwarding import forwarded
from broker_sched.amqp.topology import Names
from broker_sched.model import codec
from broker_sched.model.limits import Permit
from broker_sched.model.outcome import Outcome
from broker_sched.model.retry import backoff
from broker_sched.model.states import RETRIED_REASONS, Reason, State
from broker_sched.protocol.events import Event, reply_body
from broker_sched.protocol.headers import LIMITS, JobHeaders
from broker_sched.protocol.message import Message, reply
from broker_sched.worker.consume.isolation import ISOLATED
from broker_sched.worker.delivery import CANCELLED, Delivery

log = logging.getLogger("broker_sched.jobs")

Consequences = tuple[Event | None, list[Message]]

_UNKNOWN_WAITS_MS = (1_000, 10_000)


class Rules:
    def __init__(self, names: Names, unknown_task_timeout: float) -> None:
        self._names = names
        self._unknown_ms = int(unknown_task_timeout * 1000)

    def ended(self, delivery: Delivery, outcome: Outcome, now: float) -> Consequences:
        if outcome is CANCELLED or outcome.reason is Reason.EXPIRED:
            delivery.started_at = None  # It got a slot at most.
        if delivery.is_cancelled and (outcome.reason is not None or delivery.saw_cancel):
            return self._drop(delivery, State.CANCELLED, CANCELLED, now)
        if outcome.reason is Reason.EXPIRED:
            return self._drop(delivery, State.EXPIRED, outcome, now)
        if outcome.reason is None:
            return self._succeed(delivery, outcome, now)
        if (
            outcome.reason is Reason.UNKNOWN_TASK
            and delivery.job_headers.unknown_ms < self._unknown_ms
        ):
            return self._await_newer_worker(delivery, outcome, now)
        # Only what ran is retried: a job that kept killing workers has had its chances.
        can_retry = outcome.reason in RETRIED_REASONS and delivery.started_at is not None
        if can_retry and delivery.job_headers.attempt <= delivery.max_retries:
            return self._retry(delivery, outcome, now)
        return self._dead_letter(delivery, outcome, now)

    def handed_back(self, delivery: Delivery, *, suspected: bool) -> Consequences:
        """A republish, since a nack would bounce straight back and look like a crash."""
        job_headers, event = delivery.job_headers, None
        if suspected or delivery.started_at is not None:
            job_headers = replace(
                job_headers,
                restarts=job_headers.restarts + 1,
                suspect=job_headers.suspect + suspected,
            )
            if not delivery.is_anonymous:
                event = delivery.event(State.QUEUED)
                event.restarts, event.picked_at, event.started_at = job_headers.restarts, None, None
        properties = forwarded(delivery.properties, job_headers.to_amqp())
        return event, [Message(self._names.route, delivery.queue, delivery.body, properties)]

    def passed_on(self, delivery: Delivery, needs: list[Permit]) -> Consequences:
        """To the tracker, which sends it back when it may run."""
        headers = delivery.job_headers.to_amqp()
        if needs:
            headers[LIMITS] = codec.encode(needs).decode()
        message = _carry_on(delivery, self._names.admit, headers)
        if delivery.task and delivery.properties.priority is None:
            message.properties["priority"] = delivery.task.priority
        return None, [message]

    def _drop(self, delivery: Delivery, state: State, outcome: Outcome, now: float) -> Consequences:
        event = _failure_event(delivery, state, outcome)
        event.finished_at = now
        _log(logging.INFO, event, "dropped" if event.started_at is None else "stopped")
        return event, _replies(delivery, event)

    def _succeed(self, delivery: Delivery, outcome: Outcome, now: float) -> Consequences:
        event = delivery.event(State.SUCCEEDED)
        event.finished_at, event.result = now, outcome.result
        if log.isEnabledFor(logging.DEBUG):
            _log(logging.DEBUG, event, f"succeeded in {now - (event.started_at or now):.3f} s")
        return event, _replies(delivery, event)

    def _retry(self, delivery: Delivery, outcome: Outcome, now: float) -> Consequences:
        assert delivery.task is not None
        job_headers, delay = delivery.job_headers, outcome.retry_after
        if delay is None:
            delay = backoff(delivery.task.retry, job_headers.attempt)
        event = _failure_event(delivery, State.RETRYING, outcome)
        event.finished_at, event.retry_at = now, now + delay
        _log(logging.WARNING, event, f"retry in {delay:.1f} s")
        suspect = min(job_headers.suspect, ISOLATED) if outcome.reason is Reason.CRASHED else 0
        following = replace(
            job_headers,
            attempt=job_headers.attempt + 1,
            suspect=suspect,
            restarts=0,
            unknown_ms=0,
            granted=0,
        )
        following = replace(following, ready_ms=int(event.retry_at * 1000))
        return event, [self._delayed(delivery, following, delay)]

    def _await_newer_worker(self, delivery: Delivery, outcome: Outcome, now: float) -> Consequences:
        """In a rolling deploy, another worker soon knows the task. No retry is spent."""
        job_headers = delivery.job_headers
        shortest, longest = _UNKNOWN_WAITS_MS
        wait = min(
            max(job_headers.unknown_ms, shortest),
            longest,
            self._unknown_ms - job_headers.unknown_ms,
        )
        following = replace(
            job_headers, restarts=job_headers.restarts + 1, unknown_ms=job_headers.unknown_ms + wait
        )
        event = _failure_event(delivery, State.RETRYING, outcome)
        event.restarts, event.retry_at = following.restarts, now + wait / 1000
        level = logging.DEBUG if job_headers.unknown_ms else logging.WARNING
        _log(level, event, "waiting for a worker that knows it")
        return event, [self._delayed(delivery, following, wait / 1000)]

    def _dead_letter(self, delivery: Delivery, outcome: Outcome, now: float) -> Consequences:
        event = _failure_event(delivery, State.FAILED, outcome)
        event.finished_at = now
        _log(logging.ERROR, event, f"dead-lettered ({outcome.reason})")
        headers = delivery.job_headers.to_amqp() | {"reason": str(outcome.reason)}
        letter = _carry_on(delivery, self._names.dead, headers)
        return event, [letter, *_replies(delivery, event)]

    def _delayed(self, delivery: Delivery, job_headers: JobHeaders, seconds: float) -> Message:
        exchange, waits = ladder.entry(self._names, seconds)
        message = _carry_on(delivery, exchange, job_headers.to_amqp() | waits)
        if delivery.job and delivery.job.priority:
            message.properties["priority"] = delivery.job.priority
        elif delivery.task and delivery.properties.priority is None:
            message.properties["priority"] = delivery.task.priority
        return message


def _failure_event(delivery: Delivery, state: State, outcome: Outcome) -> Event:
    event = delivery.event(state)
    event.reason, event.error = outcome.reason, outcome.error
    return event


def _carry_on(delivery: Delivery, exchange: str, headers: dict[str, Any]) -> Message:
    properties = forwarded(delivery.properties, headers)
    if delivery.is_anonymous:
        properties["message_id"] = delivery.id
    return Message(exchange, delivery.queue, delivery.body, properties)


def _replies(delivery: Delivery, event: Event) -> list[Message]:
    asked = delivery.properties
    if not asked.reply_to:
        return []
    return [reply(asked.reply_to, asked.correlation_id, reply_body(event))]


def _log(level: int, event: Event, what: str) -> None:
    fields = {"job_id": event.id, "task": event.task, "attempt": event.attempt}
    if error := event.error:
        what = f"{error.type}: {error.message}; {what}"
        if event.state is State.FAILED and error.traceback:
            fields["traceback"] = error.traceback
    log.log(level, "%s", what, extra={"sched_job": fields})
