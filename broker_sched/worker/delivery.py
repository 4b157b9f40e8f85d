"""A job's message while this worker holds it, from its arrival to its acknowledgement."""

import functools
import time
from typing import Any, Protocol

import msgspec
import pika

from broker_sched.amqp.acks import Acks
from broker_sched.model import codec
from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import Job, id_from_property, identify, new_id, read_job
from broker_sched.model.outcome import CANCELLED, EXPIRED, Outcome, Progress
from broker_sched.model.states import State
from broker_sched.model.times import epoch, moment
from broker_sched.protocol.events import Event
from broker_sched.protocol.headers import SUBMITTED, read_job_headers
from broker_sched.tasks.context import CurrentJob
from broker_sched.tasks.definition import TaskDefinition
from broker_sched.tasks.execution import Execution


class Runner(Protocol):
    """Takes a delivery that has got a slot to its executor."""

    def start(self, delivery: "Delivery") -> None:
        """Starts the job, from any thread. The runner calls `Slots.finish` when it ends."""

    def cancel(self, delivery: "Delivery") -> None:
        """Interrupts the job, if its executor can do that."""


class Delivery:
    """A message, the job that it holds, and how far this attempt at the job has come."""

    # These defaults are on the class, because most deliveries keep them and this is the hot path.
    job: Job | None = None
    """None if the message is no valid job."""
    task: TaskDefinition | None = None
    """None if this worker does not know the job's task."""
    runner: Runner
    timeout: float | None = None
    expires_at: float | None = None
    started_at: float | None = None
    """When the job got its slot."""
    has_begun = False
    """Whether its runner has taken it up, which is a moment after it got its slot."""
    _is_getting_ready = False
    """Whether its executor is still preparing, for example by starting a child process."""
    progress: Progress | None = None
    reported_progress: Progress | None = None
    updates = 0
    """How many `running` events were sent."""
    is_cancelled = False
    saw_cancel = False
    """Whether the task's code has read `current_job().cancelled` and found it true."""
    is_settled = False
    """Whether the broker has confirmed all that follows from this delivery."""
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
        self.consumer_tag: str = method.consumer_tag
        self.is_redelivered: bool = method.redelivered
        self.queue = queue
        self.properties = properties
        self.body = body
        self.job_headers = read_job_headers(properties.headers)
        self.picked_at = self.waiting_since = time.time()
        acks.unsettled[self.tag] = self

    def read(self, max_size: int) -> InvalidJob | None:
        """Reads the job, and returns what is wrong with it, if anything. It always sets `id`."""
        problem = None
        try:
            job = self.job = read_job(self.body, max_size)
            self.task_name: str | None = job.task
            if job.expires_at is not None:
                self.expires_at = epoch(job.expires_at)
            given_id = job.id or id_from_property(self.properties.message_id)
        except InvalidJob as error:
            problem = error
            given_id, self.task_name, _ = identify(self.body, self.properties.message_id)
        self.is_anonymous = given_id is None
        """Whether the message came with no id, so that this worker made one up."""
        self.id = given_id or new_id()
        return problem

    @property
    def max_retries(self) -> int:
        assert self.job is not None
        assert self.task is not None
        return self.task.retry.max_retries if self.job.max_retries is None else self.job.max_retries

    @property
    def waited(self) -> float | None:
        """Seconds from when the attempt could run to its start, if its headers say when."""
        ready_ms = self.job_headers.ready_ms or (self.properties.headers or {}).get(SUBMITTED)
        if self.started_at is None or not isinstance(ready_ms, int) or ready_ms <= 0:
            return None
        return max(round(self.started_at - ready_ms / 1000, 4), 0)

    @property
    def may_show_as_running(self) -> bool:
        """Whether the server may be told now that the job is running."""
        if self.is_anonymous:  # After a crash it gets another id, and this one would stay running.
            return False
        # A rate limit's period must not begin while a child process is still starting.
        return not self._holds_rate_permit() or (self.has_begun and not self._is_getting_ready)

    @property
    def fingerprint(self) -> tuple[object, ...]:
        """A value that is equal for a message and its redelivery."""
        properties = self.properties
        submitted = repr((properties.headers or {}).get(SUBMITTED))
        return (
            self.body,
            self.job_headers,
            submitted,
            properties.message_id,
            properties.reply_to,
            properties.correlation_id,
        )

    def cancelled_or_expired(self, now: float | None = None) -> Outcome | None:
        """The outcome of a job that must not start after all, or None if it may start."""
        if self.is_cancelled:
            return CANCELLED
        if self.expires_at is not None and self.expires_at <= (time.time() if now is None else now):
            return EXPIRED
        return None

    def execution(self, max_result_size: int) -> Execution:
        """Begins the attempt, and returns what an executor needs to run it."""
        job = self.job
        task = self.task
        assert job is not None
        assert task is not None
        tick_ms = self.job_headers.tick_ms
        current = CurrentJob(
            id=self.id,
            task=job.task,
            queue=self.queue,
            attempt=self.job_headers.attempt,
            max_retries=self.max_retries,
            meta=job.meta or {},
            tick=moment(tick_ms / 1000) if tick_ms else None,
            _report=self._set_progress,
            _is_cancelled=self._ask_if_cancelled,
        )
        execution = Execution(task, job, current, max_result_size, self.properties.headers)
        self.has_begun = True
        if self._holds_rate_permit():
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

    def _holds_rate_permit(self) -> bool:
        if not self.job_headers.granted or self.task is None:
            return False
        return any(limit.rate for limit in self.task.limits)

    def _ask_if_cancelled(self) -> bool:
        self.saw_cancel = self.is_cancelled
        return self.saw_cancel

    def _set_progress(self, progress: Progress) -> None:
        self.progress = progress
