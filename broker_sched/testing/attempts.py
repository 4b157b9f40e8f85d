"""Makes what an attempt needs without a worker, for `run_job` and the executor harness."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from broker_sched.app import App
from broker_sched.client.submitting import JobLike, make_job
from broker_sched.hooks import Execution, Executor
from broker_sched.hooks.loading import Plugins
from broker_sched.model.errors import InvalidJob, nearest
from broker_sched.model.outcome import Progress
from broker_sched.model.states import Reason
from broker_sched.tasks.batches import BatchExecution
from broker_sched.tasks.context import CurrentJob
from broker_sched.worker.execute.runners import make_executor


class Attempts:
    """Makes the executions and executors of one app, with its plugins, as a worker would."""

    def __init__(self, app: App) -> None:
        self._settings = app._settings
        app._registry.load()
        # A test's job has no message whose trace could go on, and its spans are the test's own.
        disabled = (*self._settings.disabled_plugins, "tracing")
        settings = self._settings.model_copy(update={"disabled_plugins": disabled})
        self.plugins = Plugins(settings, app._registry.plugins).checked()
        self._plugin_tasks = self.plugins.tasks()
        self._app_tasks = app._registry.tasks
        self.plugins.activate("worker")

    def executor_for(self, execution: Execution) -> Executor:
        task = execution._task
        return make_executor(task.name, str(task.executor), self.plugins.executors())

    def batch_of(self, jobs: list[JobLike], **context: Any) -> BatchExecution:
        batches = [self.execution_of(job, **context) for job in jobs]
        members = [each.members[0] for each in batches if isinstance(each, BatchExecution)]
        if len(members) < len(jobs) or len({member.job.task for member in members}) != 1:
            raise InvalidJob("a list holds one or more jobs of one batch function")
        return BatchExecution(members)

    def execution_of(
        self,
        given: JobLike,
        *,
        attempt: int = 1,
        tick: datetime | None = None,
        cancelled: bool = False,
        on_progress: Callable[[Progress], None] = lambda _: None,
        shard: tuple[int, int] | None = None,
    ) -> Execution:
        job = make_job(given, {}, self._settings.max_job_size)
        tasks = self._plugin_tasks | self._app_tasks
        if (task := tasks.get(job.task)) is None:
            cause = f"no task is named {job.task!r}{nearest(job.task, tasks)}"
            raise InvalidJob(cause, Reason.UNKNOWN_TASK)
        current = CurrentJob(
            id=str(job.id),
            task=job.task,
            queue=job.queue or task.queue,
            attempt=attempt,
            max_retries=task.retry.max_retries if job.max_retries is None else job.max_retries,
            meta=job.meta or {},
            tick=tick,
            shard=shard,
            _report=on_progress,
            _is_cancelled=lambda: cancelled,
        )
        execution = Execution(task, job, current, self._settings.max_result_size)
        return execution if task.batch is None else BatchExecution([execution])
