"""A submitted job, as its submitter holds it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from datetime import datetime, timedelta
from typing import Any, Generic, Self, TypeVar

from broker_sched.client.session import AwaitableClient, BlockingClient, Work
from broker_sched.client.waiting import as_wait
from broker_sched.model.errors import InvalidJob, JobCancelled, JobExpired, JobFailed, JobSkipped
from broker_sched.model.job import is_name
from broker_sched.model.states import Reason, State
from broker_sched.model.status import JobStatus
from broker_sched.protocol.requests import CancelOutcome
from broker_sched.tasks.values import ANY, InvalidValue, ValueAdapter

R = TypeVar("R", covariant=True)

log = logging.getLogger(__name__)

# Done-callbacks that are under way. The loop holds its tasks only weakly.
_CALLBACKS: set[asyncio.Task[None]] = set()


_ERROR_FOR_STATE = {
    State.FAILED: JobFailed,
    State.CANCELLED: JobCancelled,
    State.EXPIRED: JobExpired,
    State.SKIPPED: JobSkipped,
}


def checked_id(job_id: object) -> str:
    """Returns an id as text, so that a caller may also give a UUID object."""
    if not is_name(text := str(job_id)):
        raise InvalidJob("a job's id is text of 1 to 255 characters")
    return text


class _Handle:
    __slots__ = ("_adapter", "_is_on_its_way", "_succeeded", "id")

    def __init__(self, job_id: str, adapter: ValueAdapter) -> None:
        self.id = job_id
        self._adapter = adapter
        self._succeeded: JobStatus | None = None
        self._is_on_its_way = False
        """Whether the job may still be a row in the user's database, unknown to any server."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    def _in_outbox(self) -> Self:
        self._is_on_its_way = True
        return self

    def _final_status(self, timeout: float | None) -> Work[JobStatus]:
        return lambda session: session.watcher.final_status(
            self.id, timeout, may_be_missing=self._is_on_its_way
        )


class JobHandle(_Handle, Generic[R]):
    __slots__ = ("_client",)

    def __init__(self, client: BlockingClient, job_id: str, adapter: ValueAdapter = ANY) -> None:
        super().__init__(job_id, adapter)
        self._client = client

    def result(self, timeout: float | None = None) -> R:
        """Waits for the job's end. Raises `JobFailed` or the like if it has no result."""
        status = self._succeeded or self._client._run(as_wait(self._final_status(timeout)))
        self._succeeded = _if_succeeded(status)
        result: R = _result_of(status, self._adapter)
        return result

    def status(self) -> JobStatus:
        return self._client._run(lambda session: session.status(self.id))

    def cancel(self) -> CancelOutcome:
        """Answers `cancelled`, `pending`, `already_started` or `already_finished`."""
        return self._client._run(lambda session: session.cancel("jobs.cancel", id=self.id))

    def move(
        self, *, run_at: datetime | None = None, delay: float | timedelta | None = None
    ) -> None:
        """Gives a scheduled job another time."""
        self._client._run(lambda session: session.move(self.id, run_at, delay))

    def signal(self, name: str, payload: Any = None, *, signal_id: str | None = None) -> None:
        """Sends a durable function a signal. A repeat of a `signal_id` does nothing."""
        self._client._run(lambda session: session.signal(self.id, name, payload, signal_id))

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Calls `callback(handle)` on the client's callback thread, once the job has ended."""

        def call(ended: Future[JobStatus]) -> None:
            self._succeeded = None if ended.exception() else _if_succeeded(ended.result())
            try:
                callback(self)
            except Exception:
                log.exception("the done-callback of job %r failed", self.id)

        self._client._run_then(self._final_status(None), call)


class AsyncJobHandle(_Handle, Generic[R]):
    __slots__ = ("_client",)

    def __init__(self, client: AwaitableClient, job_id: str, adapter: ValueAdapter = ANY) -> None:
        super().__init__(job_id, adapter)
        self._client = client

    async def result(self, timeout: float | None = None) -> R:
        """Waits for the job's end. Raises `JobFailed` or the like if it has no result."""
        status = self._succeeded or await self._client._run_async(
            as_wait(self._final_status(timeout))
        )
        self._succeeded = _if_succeeded(status)
        result: R = _result_of(status, self._adapter)
        return result

    async def status(self) -> JobStatus:
        return await self._client._run_async(lambda session: session.status(self.id))

    async def cancel(self) -> CancelOutcome:
        return await self._client._run_async(
            lambda session: session.cancel("jobs.cancel", id=self.id)
        )

    async def move(
        self, *, run_at: datetime | None = None, delay: float | timedelta | None = None
    ) -> None:
        await self._client._run_async(lambda session: session.move(self.id, run_at, delay))

    async def signal(self, name: str, payload: Any = None, *, signal_id: str | None = None) -> None:
        await self._client._run_async(
            lambda session: session.signal(self.id, name, payload, signal_id)
        )

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Calls `callback(handle)`, which may be async, on this loop once the job has ended."""

        async def call() -> None:
            try:
                self._succeeded = _if_succeeded(
                    await self._client._run_async(self._final_status(None))
                )
            except Exception:
                self._succeeded = None  # `result()` will raise it again.
            try:
                if isinstance(returned := callback(self), Awaitable):
                    await returned
            except Exception:
                log.exception("the done-callback of job %r failed", self.id)

        task = asyncio.get_running_loop().create_task(call())
        _CALLBACKS.add(task)
        task.add_done_callback(_CALLBACKS.discard)


def _if_succeeded(status: JobStatus) -> JobStatus | None:
    """A handle caches only a success, since a failed or cancelled job may be replayed."""
    return status if status.state is State.SUCCEEDED else None


def _result_of(status: JobStatus, adapter: ValueAdapter) -> Any:
    """Returns the result of a final job, or raises the exception that says why there is none."""
    if status.state is State.SUCCEEDED:
        try:
            return adapter.load(status.result)
        except InvalidValue as invalid:
            cause = f"job {status.id} succeeded, but its result does not fit the hint: {invalid}"
            raise InvalidJob(cause, Reason.INVALID_RESULT) from None
    cause = f": {status.error.type}: {status.error.message}" if status.error else ""
    error = _ERROR_FOR_STATE[status.state](f"job {status.id} {status.state}{cause}", status)
    if status.error and status.error.traceback:
        error.add_note(f"\nOn worker {status.worker}:\n{status.error.traceback.rstrip()}")
    raise error
