"""Waits for jobs to end, with one request for all the ids that were asked for together."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from broker_sched.amqp.connection import set_if_pending
from broker_sched.loops import BackgroundTasks
from broker_sched.model.errors import (
    BrokerSchedError,
    BrokerUnavailable,
    JobNotFound,
    RequestFailed,
    ResultTimeout,
    ServerUnavailable,
)
from broker_sched.model.status import JobStatus
from broker_sched.protocol.requests import MOST_IDS, Finished

# Short, because a request that a dying server took with it is noticed only by its deadline.
_LONG_POLL = 2.0
_POLL_TIMEOUT = _LONG_POLL + 3
_LAST_CHECK_TIMEOUT = 1.0
_FIRST_MISSING_PAUSE, _LONGEST_MISSING_PAUSE = 0.01, 1.0
_PAUSE_PER_ID = 50e-6

SendRequest = Callable[[str, Mapping[str, Any], float], Awaitable[Finished]]


class Watcher:
    """Polls a server with `jobs.wait` for as long as any caller waits for a job."""

    def __init__(self, request: SendRequest) -> None:
        self._request = request
        self._waiting: dict[str, set[asyncio.Future[JobStatus | Exception]]] = {}
        self._polled: set[str] = set()
        """The ids that are in a poll, or will be in the next one."""
        self._to_poll: list[str] = []
        self._polls = BackgroundTasks()
        self._last_error: Exception | None = None
        self._answered_at = 0.0

    async def final_status(
        self, job_id: str, timeout: float | None, *, may_be_missing: bool = False
    ) -> JobStatus:
        """Waits for a job's end. With `may_be_missing`, it first waits for the job to arrive."""
        if not may_be_missing:
            return await self._final_status(job_id, timeout)
        loop, pause = asyncio.get_running_loop(), _FIRST_MISSING_PAUSE
        began, left = loop.time(), timeout
        while True:
            with contextlib.suppress(JobNotFound):
                return await self._final_status(job_id, left)
            await asyncio.sleep(pause if left is None else min(pause, left))
            pause = min(2 * pause, _LONGEST_MISSING_PAUSE)
            if timeout is not None and (left := began + timeout - loop.time()) <= 0:
                raise ResultTimeout(
                    f"job {job_id} did not arrive within {timeout:g} s: it needs its "
                    "transaction's commit, and `broker-sched outbox relay`"
                )

    async def _final_status(self, job_id: str, timeout: float | None) -> JobStatus:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[JobStatus | Exception] = loop.create_future()
        self._waiting.setdefault(job_id, set()).add(future)
        if job_id not in self._polled:
            self._poll_soon([job_id])
        began = loop.time()
        try:
            async with asyncio.timeout(timeout):
                answer = await future
        except TimeoutError:
            is_short = (timeout or 0) < _LAST_CHECK_TIMEOUT
            if is_short and (status := await self._check_once(job_id)):
                return status
            raise ResultTimeout(
                f"job {job_id} did not finish within {timeout:g} s{self._timeout_hint(began)}"
            ) from None
        finally:
            self._waiting[job_id].discard(future)
            if not self._waiting[job_id]:
                del self._waiting[job_id]
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def close(self) -> None:
        await self._polls.cancel()
        for job_id in self._waiting:
            self._resolve(
                job_id, BrokerSchedError("the client was closed while it waited for a job")
            )

    async def _check_once(self, job_id: str) -> JobStatus | None:
        """Asks without waiting, so that a timeout shorter than a round trip finds an ended job."""
        with contextlib.suppress(BrokerUnavailable, ServerUnavailable):
            found = await self._request(
                "jobs.wait", {"ids": [job_id], "wait": 0}, _LAST_CHECK_TIMEOUT
            )
            return next(iter(found.jobs), None)
        return None

    def _timeout_hint(self, began: float) -> str:
        if self._last_error is not None:
            return f"; {self._last_error}"
        if self._answered_at < began:
            return "; it needs a worker on its queue, and a server to report it"
        return ""

    def _poll_soon(self, ids: list[str]) -> None:
        if ids and not self._to_poll:
            self._polls.start(self._start_polls())
        self._to_poll += ids
        self._polled.update(ids)

    async def _start_polls(self) -> None:
        ids, self._to_poll = self._to_poll, []
        for start in range(0, len(ids), MOST_IDS):
            self._polls.start(self._poll(ids[start : start + MOST_IDS]))

    async def _poll(self, ids: list[str]) -> None:
        # With many ids, a pause keeps each job's end from costing the server a search for all.
        pause = len(ids) * _PAUSE_PER_ID
        try:
            finished = await self._request(
                "jobs.wait", {"ids": ids, "wait": _LONG_POLL}, _POLL_TIMEOUT
            )
        except (BrokerUnavailable, ServerUnavailable) as error:
            self._last_error = error
        except Exception as error:
            if isinstance(error, RequestFailed) and error.code == "unavailable":
                self._last_error = error
                pause = 1
            else:
                for job_id in ids:
                    self._resolve(job_id, error)
        else:
            self._last_error = None
            self._answered_at = asyncio.get_running_loop().time()
            statuses = {status.id: status for status in finished.jobs}
            for job_id in ids:
                if status := statuses.get(finished.aliases.get(job_id, job_id)):
                    self._resolve(job_id, status)
            for job_id in finished.missing:
                self._resolve(job_id, JobNotFound(f"there is no job {job_id!r}"))
        await asyncio.sleep(pause)
        self._polled.difference_update(ids)
        self._poll_soon([job_id for job_id in ids if job_id in self._waiting])

    def _resolve(self, job_id: str, answer: JobStatus | Exception) -> None:
        for future in self._waiting.get(job_id, ()):
            set_if_pending(future, answer)
