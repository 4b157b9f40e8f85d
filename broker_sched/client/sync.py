"""The client for threads. Its connection lives on a thread of its own, so heartbeats go on."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Self, TypeVar

import msgspec

from broker_sched.client import runs
from broker_sched.client.handles import JobHandle, checked_id
from broker_sched.client.runtime import AlreadyClosed, Runtime, run_without_thread
from broker_sched.client.session import Work, cancel_by_key
from broker_sched.client.submitting import (
    CheckedJob,
    JobLike,
    JobMessage,
    MessageBuilder,
    convert_each,
)
from broker_sched.model.errors import BrokerSchedError
from broker_sched.model.job import DEFAULT_QUEUE
from broker_sched.protocol.fleet import Stats
from broker_sched.protocol.requests import CancelOutcome
from broker_sched.settings import load_settings

T = TypeVar("T")


class Client:
    """Submits jobs by task name, and asks a server about them.

    It takes any setting, and connects on first use. Share one between threads, and across forks.
    """

    def __init__(self, url: str | None = None, **settings: Any) -> None:
        self._settings = load_settings(url=url, **settings)
        self._builder = MessageBuilder(self._settings)
        self._queues = {DEFAULT_QUEUE}
        self._runtimes: dict[int, Runtime] = {}
        """By process id. A dict's `setdefault` is atomic, and unlike a lock survives a fork."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, job: str | JobLike, /, **fields: Any) -> JobHandle[Any]:
        """Submits a task name with a job's fields, or a whole job. Waits for the confirm."""
        return JobHandle(self, self._submit([self._builder.check(job, fields)])[0])

    def submit_many(self, jobs: Iterable[JobLike]) -> list[JobHandle[Any]]:
        """Checks all jobs first, then submits them without waiting for each confirm."""
        ids = self._submit(convert_each(jobs, self._builder.check))
        return [JobHandle(self, job_id) for job_id in ids]

    def job(self, job_id: object) -> JobHandle[Any]:
        return JobHandle(self, checked_id(job_id))

    def cancel(self, task: str, *, key: str) -> CancelOutcome:
        """Cancels a job by its key, even one that has not arrived yet."""
        return self._run(cancel_by_key(task, key))

    def submit_run(
        self,
        workflow: runs.WorkflowLike,
        params: Mapping[str, Any] | None = None,
        *,
        id: str | None = None,
        key: str | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> runs.RunHandle:
        """Starts a `Workflow`, or one given as data. Returns once a server has stored all of it."""
        request = runs.run_request(workflow, params, self._builder, id=id, key=key, meta=meta)
        return runs.RunHandle(self, self._run(lambda session: runs.submit(session, request)))

    def get_run(self, run_id: object) -> runs.RunHandle:
        return runs.RunHandle(self, checked_id(run_id))

    def stats(self, *, window: float | timedelta = 86_400, queue: str | None = None) -> Stats:
        """Totals, and the success rate and average times of the last `window`, up to a day."""
        return self._run(lambda session: session.stats(window, queue))

    def request(
        self, op: str, params: Mapping[str, Any] | None = None, *, timeout: float | None = None
    ) -> Any:
        """Has a server carry out an operation, and returns the result as JSON data."""
        headers = self._builder.request_headers()
        answer = self._run(
            lambda session: session.request(op, params or {}, timeout, headers=headers)
        )
        return msgspec.to_builtins(answer)

    def close(self) -> None:
        """Drops the connection and pending callbacks. A later call connects again."""
        if (runtime := self._runtimes.pop(os.getpid(), None)) is not None:
            runtime.close()

    def _submit(self, jobs: Sequence[CheckedJob]) -> list[str]:
        messages = self._builder.build(jobs, self.request)
        with self._builder.publishing(messages):
            self._publish(messages)
        return [job_id for job_id, _ in messages]

    def _publish(self, messages: Sequence[JobMessage]) -> None:
        runtime = self._runtime()
        if runtime is not None and not runtime.is_own_thread:
            session = runtime.session
            if (sent := session.begin_submit(messages)) is not None:
                if sent.batch.unconfirmed:
                    try:
                        runtime.run(lambda _: session.submit(messages, sent))
                    except AlreadyClosed:
                        raise BrokerSchedError("the client was closed during the call") from None
                return
        self._run(lambda session: session.submit(messages))

    def _runtime(self) -> Runtime | None:
        """The runtime of this process, which is started if need be. None if no thread can run."""
        runtime = self._runtimes.get(pid := os.getpid())
        if runtime is not None and runtime.is_usable and not sys.is_finalizing():
            return runtime
        if runtime is not None:  # Python's exit has closed it, and an exit handler still submits.
            self._runtimes.pop(pid, None)
        try:
            new = Runtime(self._settings, self._queues)
        except RuntimeError:
            return None
        if (runtime := self._runtimes.setdefault(pid, new)) is new:
            new.close_with(self)
        else:
            new.close()
        return runtime

    def _run(self, work: Work[T]) -> T:
        if (runtime := self._runtime()) is None:
            return run_without_thread(self._settings, self._queues, work)
        if not runtime.is_own_thread:
            try:
                return runtime.run(work)
            except AlreadyClosed:
                return self._run(work)
        # A `__del__` or a log handler runs on any thread, and this one cannot wait for itself.
        with contextlib.closing(Runtime(self._settings, self._queues)) as other:
            return other.run(work)

    async def _run_async(self, work: Work[T]) -> T:
        if (runtime := self._runtime()) is None:
            return run_without_thread(self._settings, self._queues, work)
        return await asyncio.wrap_future(runtime.submit(work))

    def _run_then(self, work: Work[T], callback: Callable[[Future[T]], object]) -> None:
        if (runtime := self._runtime()) is not None:  # Else the process ends before the job does.
            runtime.run_then(work, callback)
