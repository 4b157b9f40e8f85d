"""Builds what a worker publishes when it is done with a delivery.

That is an event for the server, and the messages that carry the job on: a retry, a dead letter,
a reply. `decide.py` chooses among them, and `batching.py` sends them.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from broker_sched.amqp import ladder
from broker_sched.amqp.forwarding import forwarded
from broker_sched.amqp.high_lane import HighLane
from broker_sched.amqp.sizes import TooLarge
from broker_sched.amqp.topology import Names
from broker_sched.hooks.observers import Observers
from broker_sched.logs import log_about_job
from broker_sched.model import codec
from broker_sched.model.limits import Permit
from broker_sched.model.outcome import CANCELLED, Outcome, failure
from broker_sched.model.retry import LONGEST_IN_LADDER, backoff
from broker_sched.model.states import Reason, State
from broker_sched.protocol.events import Event, reply_body
from broker_sched.protocol.headers import LIMITS, SUSPENSION, WAIT_UNTIL, JobHeaders
from broker_sched.protocol.message import Message, reply
from broker_sched.worker import decide
from broker_sched.worker.batching import LARGE_EVENT_BYTES, BatchPublisher
from broker_sched.worker.decide import Ending
from broker_sched.worker.delivery import Delivery

log = logging.getLogger("broker_sched.jobs")

_PAUSE_WITHOUT_LADDER = 0.5

_EventAndMessages = tuple[Event, list[Message]]


class Settler:
    """A delivery leaves the worker by one of the public methods here."""

    def __init__(
        self,
        *,
        batches: BatchPublisher,
        names: Names,
        observers: Observers,
        unknown_task_timeout: float,
        high_lane: HighLane,
        on_early_retry: Callable[[], None],
    ) -> None:
        self.batches = batches
        self.handed_back_to: set[str] = set()
        """The queues to which jobs went back since somebody last emptied this."""
        self._high_lane = high_lane
        self._on_early_retry = on_early_retry
        self._names = names
        self._observers = observers
        self._unknown_task_timeout_ms = int(unknown_task_timeout * 1000)

    def settle(self, delivery: Delivery, outcome: Outcome, now: float) -> None:
        """Ends an attempt with its outcome, whether the job ran or was refused."""
        if (stretch := delivery.stretch) is not None:
            if stretch.is_lost or outcome.is_stale:
                self.batches.add(delivery, None, [])
                return
            if outcome.suspension is not None:
                self._suspend(delivery, outcome.suspension)
                return
            if stretch.is_claimed:
                delivery.job_headers = replace(delivery.job_headers, has_started=1)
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
            case Ending.DROP_SKIPPED:
                event, messages = _drop(delivery, State.SKIPPED, outcome, now)
        size = len(event.result) + len(event.job)
        if delivery.log is not None:
            event.log = delivery.log_to_report()
            size += delivery.log.size
        if size > LARGE_EVENT_BYTES:
            self._send_large(delivery, event, messages)
            return
        self.batches.add(delivery, event, messages)
        if self._observers.states:
            self._tell_observers(delivery, event)

    def _send_large(self, delivery: Delivery, event: Event, messages: list[Message]) -> None:
        """The broker may not take the event, and then the attempt has to end in another way."""

        def on_answer(refusal: TooLarge | None) -> None:
            if refusal is None:
                self.batches.add(delivery, None, messages)
                self._tell_observers(delivery, event)
            elif event.job or event.log:  # The job's record can do without these.
                event.job, event.log = msgspec.Raw(), None
                self._send_large(delivery, event, messages)
            else:
                cause = f"the result and its report are {refusal}"
                self.settle(delivery, failure(Reason.INVALID_RESULT, cause), time.time())

        self.batches.try_event(event, on_answer)

    def _tell_observers(self, delivery: Delivery, event: Event) -> None:
        # A wait for a newer worker is no failure. It has no `finished_at`, and no plugin is told.
        if event.state in self._observers.states and event.finished_at:
            meta = delivery.job.meta if delivery.job else None
            self._observers.ended(event, meta, len(delivery.body))

    def pass_to_server(self, delivery: Delivery, permits: list[Permit], fair_key: str) -> None:
        """Sends the job to the server, which sends it back when it may run."""
        headers = replace(delivery.job_headers, fair_key=fair_key).to_amqp()
        if permits:
            headers[LIMITS] = codec.encode(permits).decode()
        message = _republished(delivery, self._names.admit, headers)
        if delivery.task and delivery.properties.priority is None:
            message.properties["priority"] = delivery.task.priority
        self.batches.add(delivery, None, [message])

    def _suspend(self, delivery: Delivery, suspension: str) -> None:
        """Sends a durable function to the server, which sends it back when a wait is over."""
        assert delivery.task is not None
        assert delivery.job is not None
        headers = replace(delivery.job_headers, has_started=1, suspect=0, unknown_ms=0).to_amqp()
        headers[SUSPENSION] = suspension
        if permits := delivery.task.permits_for(delivery.job, has_started=True):
            headers[LIMITS] = codec.encode(permits).decode()
        message = _republished(delivery, self._names.admit, headers)
        message.properties["priority"] = _priority_of(delivery)
        # The event tells the job's key that it has started, and gives its row a trace.
        is_news = not (delivery.updates or delivery.job_headers.has_started)
        event = delivery.running_event()
        event.log = delivery.log_to_report()
        self.batches.add(delivery, event if is_news or event.log else None, [message])

    def hand_back(self, delivery: Delivery, *, is_suspect: bool = False) -> None:
        """Puts the job into its queue again, with no attempt spent.

        It publishes the job anew, because a nack would bounce straight back and look like a crash.
        """
        if delivery.is_from_inbox:  # It would come straight back. A server sees that it is missing.
            self.batches.add(delivery, None, [])
            return
        is_untouched = not (is_suspect or delivery.is_redelivered or delivery.started_at)
        if is_untouched and (original := delivery.as_it_came()):
            self.batches.add(delivery, None, [original])  # That system's workers can run it too.
            return
        self.handed_back_to.add(delivery.queue)
        headers = delivery.job_headers
        event = None
        if delivery.gathers_until is not None and delivery.gathers_until < time.time():
            headers = replace(headers, gathered=1)  # Or each free slot would go to another job.
        if is_suspect:
            headers = replace(headers, suspect=headers.suspect + 1)
        if delivery.started_at is not None:
            if delivery.may_show_as_running and (log := delivery.log_to_report()):
                self.batches.add_event(replace(delivery.running_event(), log=log))
            delivery.lose_stretch()
        if not is_untouched:
            # The job may have started. Only a higher restart count outranks that, in the job's row
            # and in a durable function's journal.
            headers = replace(headers, restarts=headers.restarts + 1)
            if not delivery.is_anonymous:
                event = delivery.event(State.QUEUED)
                event.restarts = headers.restarts
                event.picked_at = None
                event.started_at = None
        properties = forwarded(delivery.properties, headers.to_amqp())
        message = Message(self._names.route, delivery.queue, delivery.body, properties)
        self.batches.add(delivery, event, [message])

    def wait_longer(self, delivery: Delivery, seconds: float) -> None:
        """Sends a retry that has come too early through the ladder again."""
        self._on_early_retry()
        # The time is now by this worker's clock, so that workers whose clocks differ agree at last.
        headers = replace(delivery.job_headers, ready_ms=int((time.time() + seconds) * 1000))

        def send(left: float) -> None:
            # In the normal lane, since the high one may be what is missing.
            exchange, ladder_headers = ladder.entry(self._names, left)
            message = _republished(delivery, exchange, headers.to_amqp() | ladder_headers)
            self.batches.add(delivery, None, [message])

        # With the ladder's queues gone, the job would race round until they are declared again.
        has_waited = "x-death" in (delivery.properties.headers or {})
        pause = 0 if has_waited else min(seconds, _PAUSE_WITHOUT_LADDER)
        asyncio.get_running_loop().call_later(pause, send, seconds - pause)

    def _retry(self, delivery: Delivery, outcome: Outcome, now: float) -> _EventAndMessages:
        assert delivery.task is not None
        delay = outcome.retry_after
        if delay is None:
            spent = delivery.job_headers.attempt - delivery.job_headers.spared
            delay = backoff(delivery.task.retry, max(spent, 1))
        event = _failure_event(delivery, State.RETRYING, outcome)
        event.finished_at = now
        event.retry_at = now + delay
        level = logging.WARNING if outcome.spends_retry else logging.INFO
        _log(level, event, f"retry in {delay:.1f} s")
        headers = decide.headers_for_retry(delivery.job_headers, outcome, event.retry_at)
        return event, [self._delayed(delivery, headers, delay)]

    def _wait_for_newer_worker(
        self, delivery: Delivery, outcome: Outcome, now: float
    ) -> _EventAndMessages:
        """Delays the job with no retry spent: in a rolling deploy, a worker soon knows its task."""
        delivery.started_at = None  # If it got a slot, its function was not called.
        waited_ms = delivery.job_headers.unknown_ms
        wait_ms = decide.wait_for_newer_worker_ms(waited_ms, self._unknown_task_timeout_ms)
        event = _failure_event(delivery, State.RETRYING, outcome)
        event.retry_at = now + wait_ms / 1000
        if delivery.job_headers.granted and outcome.needs_newer_worker:
            # Only the end of its attempt frees its permits, which other jobs may be waiting for.
            event.finished_at = now
            spared = replace(outcome, spends_retry=False)
            headers = decide.headers_for_retry(delivery.job_headers, spared, event.retry_at)
        else:
            event.restarts += 1
            headers = replace(delivery.job_headers, restarts=event.restarts)
        # The server gives its place in the queue to another job, so it needs a new turn.
        headers = replace(headers, unknown_ms=waited_ms + wait_ms, turn=0)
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
        """The job as a message that reaches its queue after a wait in the ladder or the store."""
        priority = _priority_of(delivery)
        if seconds > LONGEST_IN_LADDER:
            exchange, routing = self._names.admit, {WAIT_UNTIL: headers.ready_ms + 1}
        else:
            is_high = self._high_lane.is_there and (priority or 0) > ladder.HIGHEST_NORMAL_PRIORITY
            exchange, routing = ladder.entry(self._names, seconds, is_high=is_high)
        message = _republished(delivery, exchange, headers.to_amqp() | routing)
        message.properties["priority"] = priority
        return message


def _priority_of(delivery: Delivery) -> int | None:
    priority: int | None = delivery.properties.priority
    if delivery.job and delivery.job.priority:
        return int(delivery.job.priority)
    return int(delivery.task.priority) if delivery.task and priority is None else priority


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
    job = {"job_id": event.id, "task": event.task, "attempt": event.attempt}
    trace = None
    if error := event.error:
        text = f"{error.type}: {error.message}; {text}"
        trace = error.traceback if event.state is State.FAILED else None
    log_about_job(log, level, job, text, trace)
