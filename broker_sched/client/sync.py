"""The client for threads. Its connection lives on a thread of its own, so heartbeats go on."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any, Self, TypeVar

import msgspec

from broker_sched.client import runs
from broker_sched.client.handles import JobHandle, checked_id
from broker_sched.client.session import ClientSession, Work, cancel_by_key
from broker_sched.client.submitting import CheckedJob, JobLike, MessageBuilder, convert_each
from broker_sched.client.transport import PikaTransport
from broker_sched.loops import LoopThread
from broker_sched.model.job import DEFAULT_QUEUE
from broker_sched.protocol.fleet import Stats
from broker_sched.protocol.requests import CancelOutcome
from broker_sched.settings import Settings, load_settings

T = TypeVar("T")

_runtime_lock = threading.Lock()
# Keeps a forked child from collecting what it inherited, which would close its parent's sockets.
_inherited: list["_Runtime"] = []


def _after_fork() -> None:
    global _runtime_lock
    _runtime_lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


class _Runtime:
    """The threads and the connection of one client in one process."""

    def __init__(self, settings: Settings, queues: set[str]) -> None:
        self.pid = os.getpid()
        self.is_closed = False
        self.thread = LoopThread("broker-sched-client")
        self.session = ClientSession(settings, PikaTransport.connect, queues)
        self.callbacks = ThreadPoolExecutor(1, "broker-sched-callbacks")

    def close(self) -> None:
        if self.pid != os.getpid():
            _inherited.append(self)
        elif self.thread.is_current:  # The garbage collector runs on any thread.
            threading.Thread(target=self.close, daemon=True).start()
        else:
            self.is_closed = True
            self.thread.run(self.session.close())
            self.thread.stop()
            self.callbacks.shutdown(wait=False)


class Client:
    """Submits jobs by task name, and asks a server about them.

    It takes any setting, and connects on first use. Share one between threads, and across forks.
    """

    def __init__(self, url: str | None = None, **settings: Any) -> None:
        self._settings = load_settings(url=url, **settings)
        self._builder = MessageBuilder(self._settings)
        self._queues = {DEFAULT_QUEUE}
        self._current: _Runtime | None = None
        self._close_current: Callable[[], object] | None = None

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
        headers = self._builder.request_headers()
        request = runs.run_request(workflow, params, headers, id=id, key=key, meta=meta)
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
        with _runtime_lock:
            close = self._close_current
            self._current = self._close_current = None
        if close is not None:
            close()

    def _submit(self, jobs: Sequence[CheckedJob]) -> list[str]:
        messages = self._builder.build(jobs, self.request)
        with self._builder.publishing(messages):
            self._run(lambda session: session.submit(messages))
        return [job_id for job_id, _ in messages]

    def _runtime(self) -> _Runtime:
        """Returns the runtime of this process, which the first call after a fork starts anew."""
        runtime = self._current
        if runtime is not None and runtime.pid == os.getpid():
            return runtime
        with _runtime_lock:
            if self._current is None or self._current.pid != os.getpid():
                self._current = _Runtime(self._settings, self._queues)
                self._close_current = weakref.finalize(self, self._current.close)
            return self._current

    def _run(self, work: Work[T]) -> T:
        runtime = self._runtime()
        return runtime.thread.run(work(runtime.session))

    async def _run_async(self, work: Work[T]) -> T:
        runtime = self._runtime()
        return await asyncio.wrap_future(runtime.thread.submit(work(runtime.session)))

    def _run_then(self, work: Work[T], callback: Callable[[Future[T]], object]) -> None:
        runtime = self._runtime()

        def queue_callback(ended: Future[T]) -> None:
            if not runtime.is_closed:
                runtime.callbacks.submit(callback, ended)

        runtime.thread.submit(work(runtime.session)).add_done_callback(queue_callback)
