"""What hooks are given."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Protocol

import msgspec

from broker_sched.model import codec
from broker_sched.model.job import Job
from broker_sched.model.masking import masked
from broker_sched.model.outcome import Error
from broker_sched.model.states import State
from broker_sched.model.times import moment
from broker_sched.protocol.events import Event
from broker_sched.protocol.headers import trace_id
from broker_sched.settings import Settings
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


class Request(Protocol):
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


class Tick(msgspec.Struct, kw_only=True):
    """The job that a schedule is about to start."""

    id: str
    schedule: str
    task: str | None
    queue: str
    traceparent: str | None = None
    """Set it, and the job's attempts continue that trace."""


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
    error, started, finished, retry = (
        event.error,
        event.started_at,
        event.finished_at,
        event.retry_at,
    )
    return JobEvent(
        **{n: getattr(event, n) for n in ("id", "task", "queue", "state", "generation", "attempt")},
        started_at=moment(started) if started else None,
        finished_at=moment(finished) if finished else None,
        retry_at=moment(retry) if retry else None,
        meta=meta or {},
        result=codec.decode(event.result) if event.result else None,
        reason=event.reason,
        error=error and masked(error),
        trace_id=trace_id(event.traceparent),
    )
