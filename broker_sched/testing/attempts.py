"""What a worker makes for an attempt, made without one."""

from collections.abc import Callable
from datetime import datetime

from broker_sched.app import App
from broker_sched.builtin.http import plugin as http
from broker_sched.client.submitting import JobLike, make_job
from broker_sched.executors.plugin import all_plugins
from broker_sched.hooks import Execution, Executor
from broker_sched.hooks.loading import Plugins
from broker_sched.model.errors import InvalidJob, nearest
from broker_sched.model.outcome import Progress
from broker_sched.model.states import Reason
from broker_sched.tasks.context import CurrentJob
from broker_sched.worker.execute.runners import make_executor


def plugins_of(app: App) -> Plugins:
    return all_plugins(app._settings, app._registry).checked()


def executor_for(app: App, execution: Execution) -> Executor:
    task = execution._task
    return make_executor(task.name, str(task.executor), plugins_of(app).executors())


def execution_of(
    app: App,
    given: JobLike,
    attempt: int = 1,
    tick: datetime | None = None,
    cancelled: bool = False,
    report: Callable[[Progress], None] = lambda _: None,
) -> Execution:
    app._registry.load()
    job = make_job(given, {}, app._settings.max_job_size)
    tasks = {http.TASK: http.task()} | app._registry.tasks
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
        _report=report,
        _is_cancelled=lambda: cancelled,
    )
    return Execution(task, job, current, app._settings.max_result_size)
