"""One attempt at a job, in the test's own process and with no broker."""

import asyncio
import contextlib
import contextvars
import copy
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, Unpack, cast

from broker_sched.app import App
from broker_sched.client.submitting import JobLike
from broker_sched.hooks import Execution, WorkerInfo
from broker_sched.model import codec
from broker_sched.model.batch import outcome_of_each
from broker_sched.model.errors import ConfigError, InvalidJob
from broker_sched.model.job import Job
from broker_sched.model.outcome import Outcome, Progress
from broker_sched.tasks.batches import BatchExecution
from broker_sched.tasks.definition import ASYNCIO, PROCESS, THREAD
from broker_sched.tasks.execution import (
    await_function,
    enter_attempt,
    exit_attempt,
    run_async,
    run_plain,
)
from broker_sched.testing.attempts import Attempts
from broker_sched.testing.durable import Rehearsal, Script, refuse_misspelt_names


class Context(Script, total=False):
    attempt: int
    tick: datetime
    cancelled: bool
    on_progress: Callable[[Progress], None]
    shard: tuple[int, int]


def run_job(app: App, job: JobLike | list[JobLike], **context: Unpack[Context]) -> Any:
    """Returns the result as a submitter would get it, or raises what the task raised.

    A list of jobs is one call of a batch function, which gives a result or an exception for each.
    A durable function runs to its end, as the options of `Script` say.
    """
    __tracebackhide__ = True
    attempt = _Attempt(app, job, **context)
    if attempt.is_plain:
        return attempt.result(attempt.call())
    if asyncio._get_running_loop() is not None:
        raise ConfigError("this task needs the event loop: use `await run_job_async(...)`")
    return attempt.result(asyncio.run(attempt.run()))


async def run_job_async(app: App, job: JobLike | list[JobLike], **context: Unpack[Context]) -> Any:
    """`run_job` on the test's loop. A plain `def` gets a thread."""
    __tracebackhide__ = True
    attempt = _Attempt(app, job, **context)
    # A task of its own, so that `current_job()` ends with it.
    work = asyncio.to_thread(attempt.call) if attempt.is_plain else attempt.run()
    return attempt.result(await asyncio.create_task(work))


class _Attempt:
    def __init__(self, app: App, job: JobLike | list[JobLike], **context: Unpack[Context]) -> None:
        self._app = app
        self._attempts = Attempts(app)
        plugins = self._attempts.plugins
        self._attempt_wrappers = plugins.functions("wrap_attempt")
        options: dict[str, Any] = dict(context)
        script = cast(Script, {k: options.pop(k) for k in Script.__annotations__ if k in options})
        self._script_to_check = Script() if "_met" in options else script
        self._met: set[str] = options.pop("_met", set())  # A child shares its parent's.
        self._is_many = isinstance(job, list)
        if isinstance(job, list):
            self._execution: Execution = self._attempts.batch_of(job, **options)
        else:
            self._execution = self._attempts.execution_of(job, **options)
        self._execution._wrappers = [self._keep_error, *plugins.functions("wrap_execution")]
        if self._execution._task.is_durable:
            self._rehearse(script)
        elif script:
            raise ConfigError(f"only a durable function takes {', '.join(script)}")
        self._task = self._execution._task
        self._error: BaseException | None = None
        self._is_function = self._task.executor in (ASYNCIO, THREAD, PROCESS)
        self.is_plain = self._is_function and not self._task.is_async

    def _rehearse(self, script: Script) -> None:
        def run_child(job: Job) -> Any:
            return run_job(self._app, job, **for_child(job))

        async def run_child_async(job: Job) -> Any:
            return await run_job_async(self._app, job, **for_child(job))

        def for_child(job: Job) -> Any:
            task = self._app._registry.tasks.get(job.task)
            return (
                {**script, "cancel_at": "", "_met": self._met} if task and task.is_durable else {}
            )

        rehearsal = Rehearsal(
            self._app,
            self._execution,
            script,
            met=self._met,
            run_child=run_child,
            run_child_async=run_child_async,
        )
        task = self._execution._task = copy.copy(self._execution._task)
        task.call = rehearsal.call_async if task.is_async else rehearsal.call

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
        if self._error is None:
            refuse_misspelt_names(self._script_to_check, self._met)
        else:
            raise self._error
        if isinstance(self._execution, BatchExecution):
            results = self._results_of_batch(self._execution, outcome)
        else:
            results = [self._result_or_refusal(outcome)]
        if not self._is_many and isinstance(results[0], BaseException):
            raise results[0]
        return results if self._is_many else results[0]

    def _results_of_batch(self, batch: BatchExecution, outcome: Outcome) -> list[Any]:
        returned, results = iter(batch.results), []
        outcomes = outcome_of_each(outcome, len(batch.members))
        for member, its_outcome in zip(batch.members, outcomes, strict=True):
            value = None if member._refusal else next(returned, None)
            is_error = isinstance(value, BaseException)
            results.append(value if is_error else self._result_or_refusal(its_outcome))
        return results

    def _result_or_refusal(self, outcome: Outcome) -> Any:
        if outcome.error is not None and outcome.reason is not None:
            return InvalidJob(outcome.error.message, outcome.reason)
        return self._task.signature.result.load(codec.decode(outcome.result))

    @contextlib.contextmanager
    def _keep_error(self, _: Execution) -> Iterator[None]:
        """Keeps the exception itself for the test, since an outcome has only its text."""
        try:
            yield
        except BaseException as error:
            self._error = error
            raise
