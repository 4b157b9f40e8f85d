"""A job as the store remembers it."""

from datetime import datetime
from typing import Any

import msgspec

from broker_sched.model.outcome import Error, Progress
from broker_sched.model.states import State


class Attempt(msgspec.Struct, kw_only=True):
    generation: int
    attempt: int
    state: State
    """`running`, `succeeded` or `failed`."""
    worker: str | None = None
    picked_at: datetime | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    reason: str | None = None
    error: Error | None = None


class JobSummary(msgspec.Struct, kw_only=True):
    """One line of a listing. The times, worker and error are those of the latest attempt."""

    id: str
    state: State
    task: str | None
    queue: str
    priority: int | None
    generation: int
    attempt: int
    submitted_at: datetime
    picked_at: datetime | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    retry_at: datetime | None = None
    worker: str | None = None
    progress: Progress | None = None
    reason: str | None = None
    error: Error | None = None


class JobStatus(JobSummary, kw_only=True):
    """All that is known about a job."""

    result: Any = None
    attempts: list[Attempt] = []
    job: dict[str, Any] | None = None
    """The job as submitted, with secrets masked; null if its body is no JSON object."""
