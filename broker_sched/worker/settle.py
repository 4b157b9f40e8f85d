"""Builds what a worker publishes when it is done with a delivery.

That is an event for the server, and the messages that carry the job on: a retry, a dead letter,
a reply. `decide.py` chooses among them, and `batching.py` sends them.
"""

import logging
from typing import Any

from msgspec.structs import replace

from broker_sched.amqp import ladder
from broker_sched.amqp.forwarding import forwarded
from broker_sched.amqp.topology import Names
from broker_sched.hooks.observers import Observers
from broker_sched.model import codec
from broker_sched.model.limits import Permit
from broker_sched.model.outcome import CANCELLED, Outcome
from broker_sched.model.retry import backoff
from broker_sched.model.states import Reason, State
from broker_sched.protocol.events import Event, reply_body
from broker_sched.protocol.headers import LIMITS, JobHeaders
from broker_sched.protocol.message import Message, reply
from broker_sched.worker import decide
from broker_sched.worker.batching import BatchPublisher
from broker_sched.worker.decide import Ending
from broker_sched.worker.delivery import Delivery

log = logging.getLogger("broker_sched.jobs")

_EventAndMessages = tuple[Event, list[Message]]


class Settler:
    """A delivery leaves the worker by one of `settle`, `pass_to_server` and `hand_back`."""

    def __init__(
        self,
        *,
        batches: BatchPublisher,
        names: Names,
        observers: Observers,
        unknown_task_timeout: float,
    ) -> None:
        self.batches = batches
        self.handed_back_to: set[str] = set()
        """The queues to which jobs went back since somebody last emptied this."""
        self._names = names
        self._observers = observers
        self._unknown_task_timeout_ms = int(unknown_task_timeout * 1000)

    def settle(self, delivery: Delivery, outcome: Outcome, now: float) -> None:
        """Ends an attempt with its outcome, whether the job ran or was refused."""
        if outcome is CANCELLED or outcome.reason is Reason.EXPIRED:
            # The job may have got a slot, but it never started: it was stopped while it waited.
            delivery.started_at = None

        match decide.on_outcome(delivery, outcome, self._unknown_task_timeout_ms):
            case Ending.SUCCEED:
                event, messages = _succeed(delivery, outcome, now)
            case Ending.RETRY:
                event, messages = self._retry(delivery, outcome, now)
            case Ending.WAIT_FOR_NEWER_WORKER:
                event, messages = self._wait_for_newer_worker(delivery, outcome, now)
            case Ending.DEAD_LETTER:
                event, messages = self._dead_letter(delivery, outcome, now)
            case Ending.DROP_CANCELLED:
                event, messages = _drop(delivery, State.CANCELLED, CANCELLED, now)
            case Ending.DROP_EXPIRED:
                event, messages = _drop(delivery, State.EXPIRED, outcome, now)
        self.batches.add(delivery, event, messages)

        # A wait for a newer worker is no failure. It has no `finished_at`, and no plugin is told.
        if event.state in self._observers.states and event.finished_at:
            meta = delivery.job.meta if delivery.job else None
            self._observers.ended(event, meta, len(delivery.body))

    def pass_to_server(self, delivery: Delivery, permits: list[Permit]) -> None:
        """Sends the job to the server, which sends it back when it may run."""
        headers = delivery.job_headers.to_amqp()
        if permits:
            headers[LIMITS] = codec.encode(permits).decode()
        message = _republished(delivery, self._names.admit, headers)
        if delivery.task and delivery.properties.priority is None:
            message.properties["priority"] = delivery.task.priority
        self.batches.add(delivery, None, [message])

    def hand_back(self, delivery: Delivery, *, is_suspect: bool = False) -> None:
        """Puts the job into its queue again, with no attempt spent.

        It publishes the job anew, because a nack would bounce straight back and look like a crash.
        """
        self.handed_back_to.add(delivery.queue)
        headers = delivery.job_headers
        event = None
        if is_suspect:
            headers = replace(headers, suspect=headers.suspect + 1)
        if is_suspect or delivery.started_at is not None:
            # The server may show the job as running. Only a higher restart count outranks that.
            headers = replace(headers, restarts=headers.restarts + 1)
            if not delivery.is_anonymous:
                event = delivery.event(State.QUEUED)
                event.restarts = headers.restarts
                event.picked_at = None
                event.started_at = None
        properties = forwarded(delivery.properties, headers.to_amqp())
        message = Message(self._names.route, delivery.queue, delivery.body, properties)
        self.batches.add(delivery, event, [message])

    def _retry(self, delivery: Delivery, outcome: Outcome, now: float) -> _EventAndMessages:
        assert delivery.task is not None
        delay = outcome.retry_after
        if delay is None:
            delay = backoff(delivery.task.retry, delivery.job_headers.attempt)
        event = _failure_event(delivery, State.RETRYING, outcome)
        event.finished_at = now
        event.retry_at = now + delay
        _log(logging.WARNING, event, f"retry in {delay:.1f} s")
        headers = decide.headers_for_retry(delivery.job_headers, outcome.reason, event.retry_at)
        return event, [self._delayed(delivery, headers, delay)]

    def _wait_for_newer_worker(
        self, delivery: Delivery, outcome: Outcome, now: float
    ) -> _EventAndMessages:
        """Delays the job with no retry spent: in a rolling deploy, a worker soon knows its task."""
        waited_ms = delivery.job_headers.unknown_ms
        wait_ms = decide.wait_for_newer_worker_ms(waited_ms, self._unknown_task_timeout_ms)
        headers = replace(
            delivery.job_headers,
            restarts=delivery.job_headers.restarts + 1,
            unknown_ms=waited_ms + wait_ms,
        )
        event = _failure_event(delivery, State.RETRYING, outcome)
        event.restarts = headers.restarts
        event.retry_at = now + wait_ms / 1000
        level = logging.DEBUG if waited_ms else logging.WARNING
        _log(level, event, "waiting for a worker that knows it")
        return event, [self._delayed(delivery, headers, wait_ms / 1000)]

    def _dead_letter(self, delivery: Delivery, outcome: Outcome, now: float) -> _EventAndMessages:
        event = _failure_event(delivery, State.FAILED, outcome)
        event.finished_at = now
        _log(logging.ERROR, event, f"dead-lettered ({outcome.reason})")
        headers = delivery.job_headers.to_amqp() | {"reason": str(outcome.reason)}
        dead_letter = _republished(delivery, self._names.dead, headers)
        return event, [dead_letter, *_replies(delivery, event)]

    def _delayed(self, delivery: Delivery, headers: JobHeaders, seconds: float) -> Message:
        """The job as a message that reaches its queue after a wait in the retry ladder."""
        exchange, ladder_headers = ladder.entry(self._names, seconds)
        message = _republished(delivery, exchange, headers.to_amqp() | ladder_headers)
        if delivery.job and delivery.job.priority:
            message.properties["priority"] = delivery.job.priority
        elif delivery.task and delivery.properties.priority is None:
            message.properties["priority"] = delivery.task.priority
        return message


def _succeed(delivery: Delivery, outcome: Outcome, now: float) -> _EventAndMessages:
    event = delivery.event(State.SUCCEEDED)
    event.finished_at = now
    event.result = outcome.result
    if log.isEnabledFor(logging.DEBUG):
        _log(logging.DEBUG, event, f"succeeded in {now - (event.started_at or now):.3f} s")
    return event, _replies(delivery, event)


def _drop(delivery: Delivery, state: State, outcome: Outcome, now: float) -> _EventAndMessages:
    event = _failure_event(delivery, state, outcome)
    event.finished_at = now
    _log(logging.INFO, event, "dropped" if event.started_at is None else "stopped")
    return event, _replies(delivery, event)


def _failure_event(delivery: Delivery, state: State, outcome: Outcome) -> Event:
    event = delivery.event(state)
    event.reason = outcome.reason
    event.error = outcome.error
    return event


def _republished(delivery: Delivery, exchange: str, headers: dict[str, Any]) -> Message:
    """The job as a new message. A job that came with no id keeps the one that it got here."""
    properties = forwarded(delivery.properties, headers)
    if delivery.is_anonymous:
        properties["message_id"] = delivery.id
    return Message(exchange, delivery.queue, delivery.body, properties)


def _replies(delivery: Delivery, event: Event) -> list[Message]:
    """The reply with the job's final state, if its publisher asked for one."""
    properties = delivery.properties
    if not properties.reply_to:
        return []
    return [reply(properties.reply_to, properties.correlation_id, reply_body(event))]


def _log(level: int, event: Event, text: str) -> None:
    fields = {"job_id": event.id, "task": event.task, "attempt": event.attempt}
    if error := event.error:
        text = f"{error.type}: {error.message}; {text}"
        if event.state is State.FAILED and error.traceback:
            fields["traceback"] = error.traceback
    log.log(level, "%s", text, extra={"sched_job": fields})
