"""An executor on a loop of its own, as in a worker, and a port that its jobs can wait at."""

import asyncio
import contextlib
import contextvars
import socket
import time
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from broker_sched.app import App
from broker_sched.client.submitting import JobLike
from broker_sched.hooks import Execution, Executor, WorkerInfo
from broker_sched.loops import LoopThread
from broker_sched.model.outcome import Outcome
from broker_sched.tasks.execution import run_async
from broker_sched.tasks.loading import locate
from broker_sched.testing.attempts import Attempts

T = TypeVar("T")

CONCURRENCY = 2
_A_DAY = 86_400


class ExecutorHarness:
    """Starts, cancels and times out jobs. It waits up to `timeout` seconds for each step."""

    def __init__(self, app: App, timeout: float) -> None:
        self.timeout = timeout
        self._app = app
        self._attempts = Attempts(app)
        self._thread = LoopThread("broker-sched-executors")
        self._executor: Executor | None = None
        self._running: dict[Future[Outcome], tuple[Execution, asyncio.Task[Any]]] = {}

    def start(self, job: JobLike, *, cancel_at_once: bool = False) -> Future[Outcome]:
        execution = self._attempts.execution_of(job)
        if self._executor is None:
            executor = self._attempts.executor_for(execution)
            worker = WorkerInfo("test", CONCURRENCY, self._app._settings, locate(self._app))
            self._call(executor.start(worker), "start did not return")
            self._executor = executor
        run, outcome = self._executor.run, Future[Outcome]()

        async def attempt() -> None:
            outcome.set_result(await run_async(execution, run, _A_DAY))

        async def begin() -> None:
            task = asyncio.create_task(attempt(), context=contextvars.Context())
            self._running[outcome] = execution, task
            if cancel_at_once:
                self._thread.loop.call_soon(task.cancel)

        self._call(begin(), "run blocks the event loop, and did not let go")
        return outcome

    def cancel(self, job: Future[Outcome]) -> None:
        self._thread.loop.call_soon_threadsafe(self._running[job][1].cancel)

    def time_out(self, job: Future[Outcome]) -> None:
        """Brings the deadline forward, so that no test depends on the machine's speed."""
        deadline = self._running[job][0]._deadline
        assert deadline is not None
        self._thread.loop.call_soon_threadsafe(deadline.reschedule, 0)

    def ended(self, job: Future[T], complaint: str = "run did not end") -> T:
        assert wait([job], self.timeout).done, f"{complaint} within {self.timeout:g} s"
        return job.result()

    def clear(self) -> None:
        """Frees the slots for the next test."""
        for job in self._running:
            self.cancel(job)
        wait(self._running, self.timeout)
        self._running.clear()

    def stop(self) -> list[asyncio.Task[Any]]:
        """Stops the executor, and returns the tasks that it left on the loop."""

        async def stop(executor: Executor) -> list[asyncio.Task[Any]]:
            await executor.stop()
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others, timeout=self.timeout / 2)
            return [task for task in others if not task.done()]

        executor, self._executor = self._executor, None
        return self._call(stop(executor), "stop did not return") if executor else []

    def close(self) -> None:
        try:
            self.stop()
        finally:
            self._thread.stop()

    def _call(self, work: Coroutine[Any, Any, T], complaint: str) -> T:
        return self.ended(self._thread.submit(work), complaint)


class Gate(contextlib.ExitStack):
    """A connection shows that a job's work has begun, and its end that the work has stopped."""

    def __init__(self, timeout: float) -> None:
        super().__init__()
        self._timeout = timeout
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._listener.settimeout(0.05)
        self.port: int = self._listener.getsockname()[1]

    def await_caller(self, job: Future[Outcome]) -> None:
        deadline = time.monotonic() + self._timeout
        while not job.done() and time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                self._caller = self.enter_context(self._listener.accept()[0])
                self._caller.settimeout(self._timeout)
                return
        ending = f"it ended with {job.result()}" if job.done() else "do jobs run side by side?"
        raise AssertionError(f"the waiting job did not connect to its port: {ending}")

    def answer(self) -> None:
        self._caller.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        self._caller.shutdown(socket.SHUT_WR)

    def has_hung_up(self) -> bool:
        try:
            with contextlib.suppress(ConnectionError):
                while self._caller.recv(65_536):
                    pass
        except TimeoutError:
            return False
        return True
