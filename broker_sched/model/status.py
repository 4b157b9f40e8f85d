"""Jobs and runs as the store remembers them."""

from datetime import datetime
from typing import Any

import msgspec

from broker_sched.model.outcome import Error, Progress
from broker_sched.model.states import State


class Attempt(msgspec.Struct, kw_only=True):
    generation: int
    attempt: int
    state: State
    """`running`, `succeeded`, `failed` or `cancelled`."""
    worker: str | None = None
    picked_at: datetime | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    reason: str | None = None
    error: Error | None = None


class JobSummary(msgspec.Struct, kw_only=True):
    """One row of a listing. The times, worker and error are those of the latest attempt."""

    id: str
    state: State
    task: str | None
    queue: str
    priority: int | None
    generation: int
    attempt: int
    submitted_at: datetime
    key: str | None = None
    run_at: datetime | None = None
    expires_at: datetime | None = None
    run_id: str | None = None
    step: str | None = None
    schedule: str | None = None
    picked_at: datetime | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    retry_at: datetime | None = None
    worker: str | None = None
    progress: Progress | None = None
    reason: str | None = None
    error: Error | None = None
    trace_id: str | None = None
    waiting_for: str | None = None
    """In the state `waiting`: `limit NAME`, `turn`, `parents`, `max_parallel` or `earlier tick`.

    For a durable function also `sleep NAME`, `signal NAME`, `child NAME` or `retry NAME`.
    """


class JobStatus(JobSummary, kw_only=True):
    """All that is known about a job."""

    result: Any = None
    attempts: list[Attempt] = []
    job: dict[str, Any] | None = None
    """The job as submitted, with secrets masked; null if its body is no JSON object."""
    has_journal: bool = False
    """Whether it is a durable function that has started or got a signal. See `jobs.steps`."""
    parent_id: str | None = None
    """The durable function whose child it is."""
    is_cancelling: bool = False
    """Whether it was told to stop, and has not yet."""


class LogLine(msgspec.Struct):
    at: datetime
    level: str
    logger: str
    message: str
    omitted_before: int = 0
    """How many lines were dropped just before this one, to keep the log small."""


class AttemptLog(msgspec.Struct, kw_only=True):
    """What a job logged from one start on. An attempt starts again after a crash or a wait."""

    generation: int
    attempt: int
    worker: str | None
    started_at: datetime | None
    was_interrupted: bool = False
    """Whether its worker was lost or stopped before the task had ended."""
    lines: list[LogLine] = []


class JournalStep(msgspec.Struct, kw_only=True):
    """One row of a durable function's timeline."""

    kind: str
    """`step`, `sleep`, `signal`, `job`, `run`, `cancel` or `start over`."""
    name: str
    occurrence: int
    """How often the function had used this name before."""
    item: int
    """Its index in a `gather`."""
    state: State
    attempt: int
    started_at: datetime
    finished_at: datetime | None
    due_at: datetime | None
    child_id: str | None
    result: Any
    error: Error | None


class Timeline(msgspec.Struct):
    steps: list[JournalStep]
    signals: dict[str, int]
    """By name, how many signals no wait has taken yet."""
    cursor: str | None
    """Set if there are more steps."""


class StepStatus(msgspec.Struct, kw_only=True):
    name: str
    job_id: str
    task: str | None
    state: State
    level: int
    after: list[str]
    items: dict[str, int] | None = None
    """For `for_each`: how many of its jobs are in each state."""
    reason: str | None = None
    error: Error | None = None
    result: Any = None


class RunSummary(msgspec.Struct, kw_only=True):
    id: str
    name: str
    state: State
    """`waiting` for an earlier tick or `running`, and then `succeeded`, `failed` or `cancelled`."""
    key: str | None
    generation: int
    schedule: str | None
    submitted_at: datetime
    finished_at: datetime | None
    trace_id: str | None = None


class RunStatus(RunSummary, kw_only=True):
    params: dict[str, Any]
    meta: dict[str, Any] | None
    counts: dict[str, int]
    """How many of its jobs are in each state."""
    steps: list[StepStatus]
    cursor: str | None
    """Set if there are more steps."""
    parent_id: str | None = None
    """The durable function whose child it is."""
    is_cancelling: bool = False
    """Whether it was cancelled, and some of its jobs have not stopped yet."""
