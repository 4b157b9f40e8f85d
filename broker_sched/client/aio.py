"""The client for an application's own event loop."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping
from datetime import timedelta
from typing import Any, Self, TypeVar

import msgspec
from aio_pika.abc import AbstractConnection

from broker_sched.client import runs
from broker_sched.client.aio_transport import AioPikaTransport
from broker_sched.client.handles import AsyncJobHandle, checked_id
from broker_sched.client.session import ClientSession, Work, cancel_by_key, submit_async
from broker_sched.client.submitting import JobLike, MessageBuilder, convert_each
from broker_sched.model.job import DEFAULT_QUEUE
from broker_sched.protocol.fleet import Stats
from broker_sched.protocol.requests import CancelOutcome
from broker_sched.settings import load_settings

T = TypeVar("T")


class AsyncClient:
    """`Client` for asyncio. Each event loop that uses it gets a connection of its own.

    Given an aio-pika `connection`, it opens only channels, and leaves the connection open.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        connection: AbstractConnection | None = None,
        **settings: Any,
    ) -> None:
        if connection is not None:
            url = str(connection.url)  # type: ignore[attr-defined]
        self._settings = load_settings(url=url, **settings)
        self._builder = MessageBuilder(self._settings)
        self._connection = connection
        self._sessions: dict[asyncio.AbstractEventLoop, ClientSession] = {}
        self._closers: dict[asyncio.AbstractEventLoop, AsyncGenerator[None, None]] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def submit(self, job: str | JobLike, /, **fields: Any) -> AsyncJobHandle[Any]:
        ids = await submit_async(self, [self._builder.check(job, fields)])
        return AsyncJobHandle(self, ids[0])

    async def submit_many(self, jobs: Iterable[JobLike]) -> list[AsyncJobHandle[Any]]:
        ids = await submit_async(self, convert_each(jobs, self._builder.check))
        return [AsyncJobHandle(self, job_id) for job_id in ids]

    def job(self, job_id: object) -> AsyncJobHandle[Any]:
        return AsyncJobHandle(self, checked_id(job_id))

    async def cancel(self, task: str, *, key: str) -> CancelOutcome:
        return await self._run_async(cancel_by_key(task, key))

    async def submit_run(
        self,
        workflow: runs.WorkflowLike,
        params: Mapping[str, Any] | None = None,
        *,
        id: str | None = None,
        key: str | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> runs.AsyncRunHandle:
        return await runs.submit_async(self, workflow, params, id=id, key=key, meta=meta)

    def get_run(self, run_id: object) -> runs.AsyncRunHandle:
        return runs.AsyncRunHandle(self, checked_id(run_id))

    async def stats(self, *, window: float | timedelta = 86_400, queue: str | None = None) -> Stats:
        return await self._run_async(lambda session: session.stats(window, queue))

    async def request(
        self, op: str, params: Mapping[str, Any] | None = None, *, timeout: float | None = None
    ) -> Any:
        headers = self._builder.request_headers()
        answer = await self._run_async(
            lambda session: session.request(op, params or {}, timeout, headers=headers)
        )
        return msgspec.to_builtins(answer)

    async def close(self) -> None:
        if (closer := self._closers.pop(asyncio.get_running_loop(), None)) is not None:
            await closer.aclose()

    async def _run_async(self, work: Work[T]) -> T:
        if (loop := asyncio.get_running_loop()) not in self._sessions:
            for ended in [other for other in list(self._sessions) if other.is_closed()]:
                self._sessions.pop(ended, None)
                self._closers.pop(ended, None)
            self._sessions[loop] = ClientSession(self._settings, self._connect, {DEFAULT_QUEUE})
            self._closers[loop] = closer = _closing(self._sessions, loop)
            await anext(closer)
        return await work(self._sessions[loop])

    async def _connect(self, url: str) -> AioPikaTransport:
        if self._connection is None:
            return await AioPikaTransport.connect(url)
        return await AioPikaTransport(self._connection, is_ours=False).start()


async def _closing(
    sessions: dict[asyncio.AbstractEventLoop, ClientSession], loop: asyncio.AbstractEventLoop
) -> AsyncGenerator[None, None]:
    """Closes a loop's session when it is closed itself, which `asyncio.run` does at its end."""
    try:
        yield
    finally:
        if (session := sessions.pop(loop, None)) is not None:
            await session.close()
