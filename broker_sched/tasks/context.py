"""What a task can know about the job that it is running for."""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from datetime import datetime
from typing import Any

import msgspec

from broker_sched.model.errors import BrokerSchedError
from broker_sched.model.job_log import Line
from broker_sched.model.outcome import Progress, clip

CANCEL_POLL_SECONDS = 0.1
"""How often a wait on a job's thread looks for a cancel."""


class Stretch(msgspec.Struct, kw_only=True):
    """What a worker and a durable function tell each other, from a delivery up to the next wait."""

    id: str
    generation: int = 1
    restarts: int = 0
    spared: int = 0
    max_retries: int | None = None
    """The job's own."""
    expires_at: float | None = None
    is_claimed: bool = False
    """Whether it holds the journal. Until then its message may be a duplicate."""
    is_cancelled: bool = False
    is_lost: bool = False
    """Whether another worker has the job by now, or will get it."""

    def note_claimed(self) -> None:
        self.is_claimed = True

    def hears_cancel(self) -> bool:
        return self.is_cancelled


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
    _count_wait: Callable[[int], None] = lambda _: None
    """Called with 1 as the task begins to wait for another job or a run, and with -1 after."""
    _is_in_fork: bool = False
    """Whether this process is a copy that the task has made of its worker."""
    batch: Sequence["CurrentJob"] = ()
    """In a batch function, the job of each item, in the order of the items."""
    shard: tuple[int, int] | None = None
    """In a broadcast, this worker's index from 0, and how many workers it went to."""
    _knows_of_cancel: bool = False
    _stretch: Stretch | None = None
    _log: Callable[[Line], None] | None = None

    @property
    def cancelled(self) -> bool:
        """Whether the job was cancelled. A task on a thread must ask, since nothing can stop it.

        Once the task has seen true, its job ends as cancelled.
        """
        self._knows_of_cancel = self._is_cancelled()
        return self._knows_of_cancel

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Sets the progress in the job's status. Call it at any rate: the latest call counts."""
        numbers = float(done), None if total is None else float(total)
        if not all(number is None or abs(number) < 1e300 for number in numbers):
            raise ValueError(f"progress needs finite numbers, not {done} of {total}")
        self._report(Progress(*numbers, None if message is None else clip(str(message), 500)))


def stop_if_newly_cancelled(job: CurrentJob) -> None:
    """Raises once for a cancel that the task has not seen. A coroutine has always seen it."""
    if asyncio._get_running_loop() is None and not job._knows_of_cancel and job.cancelled:
        raise BrokerSchedError(f"nothing was submitted, since job {job.id} is cancelled")


CURRENT: ContextVar[CurrentJob] = ContextVar("broker_sched.current_job")


def current_job() -> CurrentJob:
    """The job that the calling task is running for."""
    if job := CURRENT.get(None):
        return job
    raise BrokerSchedError(
        "current_job() works only while a worker runs the task: not in a direct call, and not on "
        "a thread that the task started without contextvars.copy_context()"
    )
