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
_WAIT = 2.0
_DEADLINE = _WAIT + 3
_SHORTEST_LOOK = 1.0
_PAUSE_PER_ID = 50e-6

Ask = Callable[[str, Mapping[str, Any], float], Awaitable[Finished]]


class Watcher:
    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._waiting: dict[str, set[asyncio.Future[JobStatus | Exception]]] = {}
        self._asked: set[str] = set()
        self._unasked: list[str] = []
        self._rounds = BackgroundTasks()
        self._trouble: Exception | None = None
        self._answered_at = 0.0

    async def final_status(self, job_id: str, timeout: float | None) -> JobStatus:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[JobStatus | Exception] = loop.create_future()
        self._waiting.setdefault(job_id, set()).add(future)
        if job_id not in self._asked:
            self._ask_soon([job_id])
        began = loop.time()
        try:
            async with asyncio.timeout(timeout):
                answer = await future
        except TimeoutError:
            if (timeout or 0) < _SHORTEST_LOOK and (status := await self._look(job_id)):
                return status
            raise ResultTimeout(
                f"job {job_id} did not finish within {timeout:g} s{self._hint(began)}"
            ) from None
        finally:
            self._waiting[job_id].discard(future)
            if not self._waiting[job_id]:
                del self._waiting[job_id]
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def close(self) -> None:
        await self._rounds.cancel()
        for job_id in self._waiting:
            self._tell(job_id, BrokerSchedError("the client was closed while it waited for a job"))

    async def _look(self, job_id: str) -> JobStatus | None:
        """A timeout shorter than a round trip must still find a job that has ended."""
        with contextlib.suppress(BrokerUnavailable, ServerUnavailable):
            found = await self._ask("jobs.wait", {"ids": [job_id], "wait": 0}, _SHORTEST_LOOK)
            return next(iter(found.jobs), None)
        return None

    def _hint(self, began: float) -> str:
        if self._trouble is not None:
            return f"; {self._trouble}"
        if self._answered_at < began:
            return "; it needs a worker on its queue, and a server to report it"
        return ""

    def _ask_soon(self, ids: list[str]) -> None:
        if ids and not self._unasked:
            self._rounds.start(self._dispatch())
        self._unasked += ids
        self._asked.update(ids)

    async def _dispatch(self) -> None:
        ids, self._unasked = self._unasked, []
        for start in range(0, len(ids), MOST_IDS):
            self._rounds.start(self._round(ids[start : start + MOST_IDS]))

    async def _round(self, ids: list[str]) -> None:
        # With many ids, a pause keeps each job's end from costing the server a search for all.
        pause = len(ids) * _PAUSE_PER_ID
        try:
            finished = await self._ask("jobs.wait", {"ids": ids, "wait": _WAIT}, _DEADLINE)
        except (BrokerUnavailable, ServerUnavailable) as error:
            self._trouble = error
        except Exception as error:
            if isinstance(error, RequestFailed) and error.code == "unavailable":
                self._trouble, pause = error, 1
            else:
                for job_id in ids:
                    self._tell(job_id, error)
        else:
            self._trouble, self._answered_at = None, asyncio.get_running_loop().time()
            statuses = {status.id: status for status in finished.jobs}
            for job_id in ids:
                if status := statuses.get(finished.aliases.get(job_id, job_id)):
                    self._tell(job_id, status)
            for job_id in finished.missing:
                self._tell(job_id, JobNotFound(f"there is no job {job_id!r}"))
        await asyncio.sleep(pause)
        self._asked.difference_update(ids)
        self._ask_soon([job_id for job_id in ids if job_id in self._waiting])

    def _tell(self, job_id: str, answer: JobStatus | Exception) -> None:
        for future in self._waiting.get(job_id, ()):
            set_if_pending(future, answer)
