"""One attempt at a job, in the test's own process and with no broker."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, TypedDict, Unpack

from broker_sched.app import App
from broker_sched.client.submitting import JobLike
from broker_sched.hooks import Execution, WorkerInfo
from broker_sched.model import codec
from broker_sched.model.errors import ConfigError, InvalidJob
from broker_sched.model.outcome import Outcome, Progress
from broker_sched.tasks.definition import ASYNCIO, PROCESS, THREAD
from broker_sched.tasks.execution import (
    await_function,
    enter_attempt,
    exit_attempt,
    run_async,
    run_plain,
)
from broker_sched.testing.attempts import Attempts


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
    def __init__(self, app: App, job: JobLike, **context: Unpack[Context]) -> None:
        self._app = app
        self._attempts = Attempts(app)
        plugins = self._attempts.plugins
        self._attempt_wrappers = plugins.functions("wrap_attempt")
        self._execution = self._attempts.execution_of(job, **context)
        self._execution._wrappers = [self._keep_error, *plugins.functions("wrap_execution")]
        self._task = self._execution._task
        self._error: BaseException | None = None
        self._is_function = self._task.executor in (ASYNCIO, THREAD, PROCESS)
        self.is_plain = self._is_function and not self._task.is_async

    def call(self) -> Outcome:
        """Makes the attempt of a plain `def`, on this thread."""
        outcome = enter_attempt(self._execution, self._attempt_wrappers)
        if outcome is None:
            outcome = contextvars.copy_context().run(run_plain, self._execution)
        return exit_attempt(self._execution, outcome, is_cancelled=False)

    async def run(self) -> Outcome:
        """Makes the attempt of any other task, on this loop."""
        if self._is_function:
            return await self._run_with(await_function)
        executor = self._attempts.executor_for(self._execution)
        worker = WorkerInfo("test", concurrency=1, settings=self._app._settings, locator=None)
        await executor.start(worker)
        try:
            return await self._run_with(executor.run)
        finally:
            await executor.stop()

    async def _run_with(self, run: Callable[[Execution], Any]) -> Outcome:
        timeout = self._execution._job.timeout or self._task.timeout
        outcome = enter_attempt(self._execution, self._attempt_wrappers)
        if outcome is None:
            outcome = await run_async(self._execution, run, timeout)
        return exit_attempt(self._execution, outcome, is_cancelled=False)

    def result(self, outcome: Outcome) -> Any:
        __tracebackhide__ = True
        if self._error is not None:
            raise self._error
        if outcome.error is not None and outcome.reason is not None:
            raise InvalidJob(outcome.error.message, outcome.reason)
        return self._task.signature.result.load(codec.decode(outcome.result))

    @contextlib.contextmanager
    def _keep_error(self, _: Execution) -> Iterator[None]:
        """Keeps the exception itself for the test, since an outcome has only its text."""
        try:
            yield
        except BaseException as error:
            self._error = error
            raise
