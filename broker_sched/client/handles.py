"""A submitted job, as its submitter holds it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from datetime import datetime, timedelta
from typing import Any, Generic, Protocol, Self, TypeVar

from broker_sched.client.envelopes import result_of
from broker_sched.client.session import ClientSession
from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import is_name
from broker_sched.model.status import JobStatus
from broker_sched.protocol.requests import CancelOutcome
from broker_sched.tasks.values import ANY, ValueAdapter

R = TypeVar("R", covariant=True)
T = TypeVar("T")
Work = Callable[[ClientSession], Coroutine[Any, Any, T]]

log = logging.getLogger(__name__)

# The loop holds a task only weakly.
_CALLBACKS: set[asyncio.Task[None]] = set()


class Blocks(Protocol):
    def _run(self, work: Work[T]) -> T: ...

    def _then(self, work: Work[T], callback: Callable[[Future[T]], object]) -> None: ...


class Awaits(Protocol):
    async def _call(self, work: Work[T]) -> T: ...


def checked_id(job_id: object) -> str:
    """A UUID object is as good as its text."""
    if not is_name(text := str(job_id)):
        raise InvalidJob("a job's id is text of 1 to 255 characters")
    return text


class _Handle:
    __slots__ = ("_adapter", "_final", "id")

    def __init__(self, job_id: str, adapter: ValueAdapter) -> None:
        self.id = job_id
        self._adapter = adapter
        self._final: JobStatus | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    def _wait(self, timeout: float | None) -> Work[JobStatus]:
        return lambda session: session.watcher.final_status(self.id, timeout)


class JobHandle(_Handle, Generic[R]):
    __slots__ = ("_client",)

    def __init__(self, client: Blocks, job_id: str, adapter: ValueAdapter = ANY) -> None:
        super().__init__(job_id, adapter)
        self._client = client

    def result(self, timeout: float | None = None) -> R:
        """Waits for the job's end. Raises `JobFailed` or one of its kin if it has no result."""
        status = self._final or self._client._run(self._wait(timeout))
        self._final = _keepable(status)
        result: R = result_of(status, self._adapter)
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

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Calls it with this handle, on the client's callback thread, once the job has ended."""

        def call(ended: Future[JobStatus]) -> None:
            self._final = None if ended.exception() else _keepable(ended.result())
            try:
                callback(self)
            except Exception:
                log.exception("the done-callback of job %r failed", self.id)

        self._client._then(self._wait(None), call)


class AsyncJobHandle(_Handle, Generic[R]):
    __slots__ = ("_client",)

    def __init__(self, client: Awaits, job_id: str, adapter: ValueAdapter = ANY) -> None:
        super().__init__(job_id, adapter)
        self._client = client

    async def result(self, timeout: float | None = None) -> R:
        """Waits for the job's end. Raises `JobFailed` or one of its kin if it has no result."""
        status = self._final or await self._client._call(self._wait(timeout))
        self._final = _keepable(status)
        result: R = result_of(status, self._adapter)
        return result

    async def status(self) -> JobStatus:
        return await self._client._call(lambda session: session.status(self.id))

    async def cancel(self) -> CancelOutcome:
        return await self._client._call(lambda session: session.cancel("jobs.cancel", id=self.id))

    async def move(
        self, *, run_at: datetime | None = None, delay: float | timedelta | None = None
    ) -> None:
        await self._client._call(lambda session: session.move(self.id, run_at, delay))

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Calls it with this handle, on this loop, once the job has ended. It may be async."""

        async def call() -> None:
            try:
                self._final = _keepable(await self._client._call(self._wait(None)))
            except Exception:
                self._final = None  # `result()` will raise it again.
            try:
                if isinstance(returned := callback(self), Awaitable):
                    await returned
            except Exception:
                log.exception("the done-callback of job %r failed", self.id)

        task = asyncio.get_running_loop().create_task(call())
        _CALLBACKS.add(task)
        task.add_done_callback(_CALLBACKS.discard)


def _keepable(status: JobStatus) -> JobStatus | None:
    """Only success lasts: a dead letter may be replayed."""
    return status if status.state == "succeeded" else None
