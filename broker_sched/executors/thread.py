"""The executor for a plain `def`."""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

from broker_sched.hooks import Execution, WorkerInfo
from broker_sched.model.outcome import Outcome
from broker_sched.tasks.execution import run_plain


class ThreadExecutor:
    """Runs jobs on daemon threads. The standard pool would keep a drained worker from exiting."""

    async def start(self, worker: WorkerInfo) -> None:
        self._max_threads = worker.concurrency
        self._threads = 0
        self._lock = threading.Lock()
        self._idle = threading.Semaphore(0)
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()

    async def run(self, execution: Execution) -> Outcome:
        outcome: Future[Outcome] = Future()
        outcome.set_running_or_notify_cancel()
        self.hand_over(lambda: outcome.set_result(self.run_here(execution)))
        return await asyncio.wrap_future(outcome)

    async def stop(self) -> None:
        for _ in range(self._threads):
            self._inbox.put(None)

    def hand_over(self, work: Callable[[], object]) -> None:
        """Runs `work` on a free thread. A worker uses this to run job after job on one thread."""
        self._inbox.put(work)
        if self._threads < self._max_threads and not self._idle.acquire(blocking=False):
            with self._lock:
                self._threads += 1
                name = f"broker-sched-job-{self._threads}"
            threading.Thread(target=self._serve, name=name, daemon=True).start()

    @staticmethod
    def run_here(execution: Execution) -> Outcome:
        return contextvars.Context().run(run_plain, execution)

    def _serve(self) -> None:
        while work := self._inbox.get():
            work()
            del work  # It holds the job's arguments.
            if self._threads < self._max_threads:
                self._idle.release()
