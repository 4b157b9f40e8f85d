"""One attempt at a job, in the test's own process and with no broker."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, TypedDict, Unpack

from broker_sched.app import App
from broker_sched.client.submitting import JobLike
from broker_sched.executors.plugin import wrappers
from broker_sched.hooks import Execution, WorkerInfo
from broker_sched.model import codec
from broker_sched.model.errors import ConfigError, InvalidJob
from broker_sched.model.outcome import Outcome, Progress
from broker_sched.tasks.definition import ASYNCIO, PROCESS, THREAD
from broker_sched.tasks.execution import await_function, run_async, run_plain
from broker_sched.testing import attempts


class Context(TypedDict, total=False):
    attempt: int
    tick: datetime
    cancelled: bool
    on_progress: Callable[[Progress], None]


def run_job(app: App, job: JobLike, **context: Unpack[Context]) -> Any:
    """Returns the result as a submitter would get it, or raises what the task raised."""
    __tracebackhide__ = True
    attempt = _Attempt(app, job, **context)
    if attempt.is_plain:
        return attempt.result(attempt.call())
    if asyncio._get_running_loop() is not None:
        raise ConfigError("this task needs the event loop: use `await run_job_async(...)`")
    return attempt.result(asyncio.run(attempt.run()))


async def run_job_async(app: App, job: JobLike, **context: Unpack[Context]) -> Any:
    """`run_job` on the test's loop. A plain `def` gets a thread."""
    __tracebackhide__ = True
    attempt = _Attempt(app, job, **context)
    # A task of its own, so that `current_job()` ends with it.
    work = asyncio.to_thread(attempt.call) if attempt.is_plain else attempt.run()
    return attempt.result(await asyncio.create_task(work))


class _Attempt:
    def __init__(
        self,
        app: App,
        job: JobLike,
        *,
        attempt: int = 1,
        tick: datetime | None = None,
        cancelled: bool = False,
        on_progress: Callable[[Progress], None] = lambda _: None,
    ) -> None:
        self._app = app
        self._execution = attempts.execution_of(app, job, attempt, tick, cancelled, on_progress)
        self._execution._wrappers = [self._keep_error, *wrappers(attempts.plugins_of(app), None)]
        self._task = self._execution._task
        self._error: BaseException | None = None
        self._is_function = self._task.executor in (ASYNCIO, THREAD, PROCESS)
        self.is_plain = self._is_function and not self._task.is_async

    def call(self) -> Outcome:
        return contextvars.copy_context().run(run_plain, self._execution)

    async def run(self) -> Outcome:
        timeout = self._execution._job.timeout or self._task.timeout
        if self._is_function:
            return await run_async(self._execution, await_function, timeout)
        executor = attempts.executor_for(self._app, self._execution)
        await executor.start(WorkerInfo("test", 1, self._app._settings, None))
        try:
            return await run_async(self._execution, executor.run, timeout)
        finally:
            await executor.stop()

    def result(self, outcome: Outcome) -> Any:
        __tracebackhide__ = True
        if self._error is not None:
            raise self._error
        if outcome.error is not None and outcome.reason is not None:
            raise InvalidJob(outcome.error.message, outcome.reason)
        return self._task.signature.result.load(codec.decode(outcome.result))

    @contextlib.contextmanager
    def _keep_error(self, _: Execution) -> Iterator[None]:
        """An outcome has only the error's text, and a test wants the error itself."""
        try:
            yield
        except BaseException as error:
            self._error = error
            raise
