"""A job message in this worker's hands, from its arrival to its acknowledgement."""

import functools
import time
from typing import Any, Protocol

import msgspec
import pika

from broker_sched.amqp.acks import Acks
from broker_sched.model import codec
from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import Job, id_from_property, identify, new_id, read_job
from broker_sched.model.outcome import Outcome, Progress, failure
from broker_sched.model.states import Reason, State
from broker_sched.model.times import epoch, moment
from broker_sched.protocol.events import Event
from broker_sched.protocol.headers import SUBMITTED, read_job_headers
from broker_sched.tasks.context import CurrentJob
from broker_sched.tasks.definition import TaskDefinition
from broker_sched.tasks.execution import Execution

CANCELLED = failure(Reason.CANCELLED, "it was cancelled")


class Runner(Protocol):
    """Takes a delivery that has got a slot to its executor."""

    def start(self, delivery: "Delivery") -> None:
        """Starts the job, from any thread. The runner calls `Slots.finish` when it ends."""

    def cancel(self, delivery: "Delivery") -> None:
        """Interrupts the job, if its executor can do that."""


class Delivery:
    # Most deliveries keep these defaults, and this is the hot path.
    job: Job | None = None
    task: TaskDefinition | None = None
    runner: Runner
    timeout: float | None = None
    started_at: float | None = None
    progress: Progress | None = None
    reported: Progress | None = None
    updates = 0
    """How many `running` events were sent."""
    is_settled = False
    is_cancelled = False
    saw_cancel = False
    has_begun = False
    _is_getting_ready = False
    expires_at: float | None = None
    traceparent: str | None = None

    def __init__(
        self,
        acks: Acks["Delivery"],
        method: Any,
        queue: str,
        properties: pika.BasicProperties,
        body: bytes,
    ) -> None:
        self.acks = acks
        self.tag: int = method.delivery_tag
        self.consumer: str = method.consumer_tag
        self.queue = queue
        self.properties = properties
        self.body = body
        self.job_headers = read_job_headers(properties.headers)
        self.picked_at = self.waiting_since = time.time()
        acks.unsettled[self.tag] = self

    def read(self, max_size: int) -> InvalidJob | None:
        """Gives the delivery an id in any case, and returns why its job cannot run, if so."""
        problem = None
        try:
            job = self.job = read_job(self.body, max_size)
            self.task_name: str | None = job.task
            if job.expires_at is not None:
                self.expires_at = epoch(job.expires_at)
            given = job.id or id_from_property(self.properties.message_id)
        except InvalidJob as error:
            problem = error
            given, self.task_name, _ = identify(self.body, self.properties.message_id)
        self.is_anonymous = given is None
        self.id = given or new_id()
        return problem

    @property
    def max_retries(self) -> int:
        assert self.job is not None
        assert self.task is not None
        return self.task.retry.max_retries if self.job.max_retries is None else self.job.max_retries

    @property
    def waited(self) -> float | None:
        ready = self.job_headers.ready_ms or (self.properties.headers or {}).get(SUBMITTED)
        if self.started_at is None or not isinstance(ready, int) or ready <= 0:
            return None
        return max(round(self.started_at - ready / 1000, 4), 0)

    @property
    def may_show_as_running(self) -> bool:
        if self.is_anonymous:  # It would get another id after a crash, and leave this row running.
            return False
        # A rate limit's period must not begin while a child process is still starting.
        return not self._holds_a_rate() or (self.has_begun and not self._is_getting_ready)

    @property
    def fingerprint(self) -> tuple[object, ...]:
        """Equal for a message and its redelivery."""
        asked = self.properties
        submitted = repr((asked.headers or {}).get(SUBMITTED))
        return (
            self.body,
            self.job_headers,
            submitted,
            asked.message_id,
            asked.reply_to,
            asked.correlation_id,
        )

    def cancelled_or_expired(self) -> Outcome | None:
        """The outcome of a job that must not start after all, or None if it may start."""
        if self.is_cancelled:
            return CANCELLED
        if self.expires_at is not None and self.expires_at <= time.time():
            return failure(Reason.EXPIRED, "it did not start before its expires_at")
        return None

    def execution(self, max_result_size: int) -> Execution:
        job, task = self.job, self.task
        assert job is not None
        assert task is not None
        current = CurrentJob(
            *(
                self.id,
                job.task,
                self.queue,
                self.job_headers.attempt,
                self.max_retries,
                job.meta or {},
            ),
            moment(self.job_headers.tick_ms / 1000) if self.job_headers.tick_ms else None,
            self._note,
            self._ask_if_cancelled,
        )
        execution = Execution(task, job, current, max_result_size, self.properties.headers)
        self.has_begun = True
        if self._holds_a_rate():
            execution._on_untimed = functools.partial(setattr, self, "_is_getting_ready")
        return execution

    def event(self, state: State) -> Event:
        """An event with all that is known about this attempt so far."""
        headers = self.job_headers
        event = Event(
            id=self.id,
            state=state,
            queue=self.queue,
            task=self.task_name,
            generation=headers.generation,
            attempt=headers.attempt,
            restarts=headers.restarts,
            picked_at=self.picked_at,
            started_at=self.started_at,
            progress=self.progress,
            waited=self.waited,
            traceparent=self.traceparent,
        )
        if headers.admitted:
            event.admitted = True
            event.granted = bool(headers.granted)
        if self.is_anonymous and self.job is not None:
            event.job = msgspec.Raw(codec.without_bom(self.body))
            event.priority = self.properties.priority
        return event

    def running_event(self) -> Event:
        event = self.event(State.RUNNING)
        event.updates = self.updates
        return event

    def _holds_a_rate(self) -> bool:
        return bool(
            self.job_headers.granted and self.task and any(x.rate for x in self.task.limits)
        )

    def _ask_if_cancelled(self) -> bool:
        self.saw_cancel = self.is_cancelled
        return self.saw_cancel

    def _note(self, progress: Progress) -> None:
        self.progress = progress
