"""What a task can know about the job that it is running for."""

from collections.abc import Callable
from contextvars import ContextVar
from datetime import datetime
from typing import Any

import msgspec

from broker_sched.model.errors import BrokerSchedError
from broker_sched.model.outcome import Progress, clip


class CurrentJob(msgspec.Struct):
    id: str
    task: str
    queue: str
    attempt: int
    """1 at first, and one more with each retry."""
    max_retries: int
    meta: dict[str, Any]
    tick: datetime | None
    """The time of the schedule's tick that made this job or its run."""
    _report: Callable[[Progress], None]
    _is_cancelled: Callable[[], bool]

    @property
    def cancelled(self) -> bool:
        """Whether the job was cancelled. A task on a thread must ask, since nothing can stop it.

        Once the task has seen true, its job ends as cancelled.
        """
        return self._is_cancelled()

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Sets the progress in the job's status. Call it at any rate: the latest call counts."""
        numbers = float(done), None if total is None else float(total)
        if not all(number is None or abs(number) < 1e300 for number in numbers):
            raise ValueError(f"progress needs finite numbers, not {done} of {total}")
        self._report(Progress(*numbers, None if message is None else clip(str(message), 500)))


CURRENT: ContextVar[CurrentJob] = ContextVar("broker_sched.current_job")


def current_job() -> CurrentJob:
    """The job that the calling task is running for."""
    if job := CURRENT.get(None):
        return job
    raise BrokerSchedError(
        "current_job() works only while a worker runs the task, not in a direct call"
    )
