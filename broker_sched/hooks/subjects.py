"""What hooks are given."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, Protocol

import msgspec

from broker_sched.model import codec
from broker_sched.model.job import DEFAULT_QUEUE, Job, identify
from broker_sched.model.masking import masked
from broker_sched.model.outcome import Error
from broker_sched.model.priority import Priority
from broker_sched.model.retry import Retry
from broker_sched.model.states import State
from broker_sched.model.times import moment
from broker_sched.protocol.events import Event
from broker_sched.protocol.headers import trace_id
from broker_sched.protocol.message import Message
from broker_sched.settings import Settings, check_setting_names
from broker_sched.tasks.definition import TaskDefinition
from broker_sched.tasks.execution import headers_as_text
from broker_sched.tasks.loading import Locator


class WorkerInfo:
    """A worker process."""

    def __init__(
        self, name: str, concurrency: int, settings: Settings, locator: Locator | None
    ) -> None:
        self.name = name
        self.concurrency = concurrency
        """The most calls to an executor's `run` that are under way at once."""
        self._settings = settings
        self._locator = locator

    @property
    def broker(self) -> tuple[str, int] | None:
        """The host and port of the broker's first URL, if one is set."""
        return self._settings.broker

    def setting(self, name: str) -> Any:
        """Returns one of the worker's settings, by the name that `App` takes it under."""
        check_setting_names({name: None})
        return getattr(self._settings, name)


class TaskRegistry:
    """Takes the tasks of one plugin."""

    def __init__(self, add: Callable[[TaskDefinition], None]) -> None:
        self._add = add

    def add(
        self,
        function: Callable[..., Any] | None,
        *,
        name: str,
        executor: str | None = None,
        retry: Retry | None = None,
        timeout: float | None = None,
    ) -> None:
        """Adds a task, with the options of `@app.task`. An app's own task of that name wins.

        There is no queue or priority, since a submitter knows only the task's name.
        """
        task = TaskDefinition(
            name=name,
            function=function,
            queue=DEFAULT_QUEUE,
            priority=Priority.MEDIUM,
            retry=Retry() if retry is None else retry,
            timeout=timeout,
            executor=executor,
            executor_options={},
            limits=(),
        )
        self._add(task)


class Request(Protocol):
    """The signature of `Client.request`."""

    def __call__(
        self, op: str, params: Mapping[str, Any] | None = None, *, timeout: float | None = None
    ) -> Any: ...


class Submission:
    """A job that is about to be submitted."""

    def __init__(
        self,
        job: Job,
        settings: Settings,
        has_own_priority: bool,
        request: Request,
        batch: dict[str, Any],
    ) -> None:
        self.job = job
        """Change any field but `id`. Its arguments are JSON data."""
        self.namespace = settings.namespace
        self.max_job_size = settings.max_job_size
        """The most bytes of JSON that the changed job may take."""
        self.has_own_priority = has_own_priority
        """Whether the caller gave this job a priority, as opposed to its task's default."""
        self.request = request
        """`Client.request`, on the submitter's connection."""
        self.batch = batch
        """Shared by the jobs of one `submit_many`. Keep notes in it under your plugin's name."""


class OutgoingJob(msgspec.Struct, kw_only=True, frozen=True):
    """A job that is about to be published."""

    id: str
    task: str | None
    queue: str
    headers: dict[str, Any]
    """The message's AMQP headers. Add to them, and leave those that start with `sched-` alone."""
    exchange: str = ""


class Publish:
    """The jobs of one submit, on their way to the broker."""

    # Every submit makes one, so it does no work until a plugin reads it.
    _jobs: list[OutgoingJob] | None = None

    def __init__(
        self,
        messages: Sequence[tuple[str, Message]],
        caller_headers: Mapping[Any, Any] | None,
        settings: Settings,
    ) -> None:
        self._settings = settings
        self._messages = messages
        self._caller_headers = caller_headers

    @property
    def jobs(self) -> list[OutgoingJob]:
        if self._jobs is None:
            self._jobs = [_outgoing(job_id, message) for job_id, message in self._messages]
        return self._jobs

    @property
    def broker(self) -> tuple[str, int] | None:
        """The host and port of the broker's first URL, if one is set."""
        return self._settings.broker

    @property
    def caller_headers(self) -> dict[str, str] | None:
        """In a server, the headers of the request that it submits for. In a client, None."""
        return None if self._caller_headers is None else headers_as_text(self._caller_headers)


def _outgoing(job_id: str, message: Message) -> OutgoingJob:
    _, task, _ = identify(message.body, None)
    headers = message.properties["headers"]
    return OutgoingJob(
        id=job_id,
        task=task,
        queue=str(message.routing_key),
        headers=headers,
        exchange=message.exchange,
    )


class Tick(msgspec.Struct, kw_only=True):
    """The job that a schedule is about to start."""

    id: str
    schedule: str
    task: str | None
    queue: str
    traceparent: str | None = None
    """Set it, and the job's attempts continue that trace."""
    exchange: str = ""


class Run(msgspec.Struct, kw_only=True):
    """A run of a workflow, at its start or at its end."""

    id: str
    name: str
    schedule: str | None
    state: State
    started_at: datetime
    """When it started, or was last resumed under a new `traceparent`."""
    finished_at: datetime | None
    parent: str | None
    """The `traceparent` of whatever started or resumed the run."""
    traceparent: str | None
    """The run's own. Set it in `before_run`, and the run's steps continue that trace."""


class JobEvent(msgspec.Struct, kw_only=True, frozen=True):
    """One attempt at a job, or the end of a job that had none."""

    id: str
    task: str | None
    """None if the body names none."""
    queue: str
    state: State
    generation: int
    attempt: int
    meta: dict[str, Any]
    started_at: datetime | None
    finished_at: datetime | None
    retry_at: datetime | None
    result: Any
    reason: str | None
    error: Error | None
    """With `type`, `message` and `traceback`."""
    trace_id: str | None


def job_event(event: Event, meta: dict[str, Any] | None) -> JobEvent:
    """Turns a worker's or server's event into what observers are given."""
    return JobEvent(
        id=event.id,
        task=event.task,
        queue=event.queue,
        state=event.state,
        generation=event.generation,
        attempt=event.attempt,
        meta=meta or {},
        started_at=moment(event.started_at) if event.started_at else None,
        finished_at=moment(event.finished_at) if event.finished_at else None,
        retry_at=moment(event.retry_at) if event.retry_at else None,
        result=codec.decode(event.result) if event.result else None,
        reason=event.reason,
        error=event.error and masked(event.error),
        trace_id=trace_id(event.traceparent),
    )
