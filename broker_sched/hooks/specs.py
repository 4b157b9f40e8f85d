"""Every hook that a plugin can implement.

A plugin is a module or an object with `@hookimpl` functions of these names. Install it under the
entry point group `broker_sched`, or pass it to `App(plugins=[...])`. Hooks are plain `def`s.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

import pluggy

from broker_sched.hooks.queues import QueueRegistry
from broker_sched.hooks.subjects import (
    JobEvent,
    Publish,
    Run,
    Submission,
    TaskRegistry,
    Tick,
    WorkerInfo,
)
from broker_sched.model.status import RunStatus
from broker_sched.tasks.execution import Execution

PROJECT = "broker_sched"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


class Executor(Protocol):
    """A strategy for running jobs. Its methods share a loop that owns no connection."""

    async def start(self, worker: WorkerInfo) -> None:
        """Called before the worker takes its first job, if one of its tasks needs it."""

    async def run(self, execution: Execution) -> Any:
        """Returns the job's result, or raises to fail the attempt.

        A timeout, a cancel or the end of the grace period cancels this call: stop the work then.
        """

    async def stop(self) -> None:
        """Called after the last `run` has ended."""


# These set a process up. What they raise stops it from starting.


@hookspec
def activate(role: Literal["worker", "server"]) -> bool:  # type: ignore[empty-body]
    """Prepares the plugin as a process starts, and says whether it has work to do there.

    After `False`, the process calls none of the plugin's hooks for attempts, ticks and runs, and
    no observer, so a plugin that is switched off costs nothing. A worker and each of its child
    processes call it after the app's start hooks. A client never calls it.
    """


@hookspec
def executors() -> Mapping[str, Callable[[], Executor]]:  # type: ignore[empty-body]
    """Returns executor classes, by the name that a task gives as `executor=`."""


@hookspec
def register_tasks(registry: TaskRegistry) -> None:
    """Adds tasks that every worker has, whatever its app. It is called before `activate`."""


@hookspec
def register_queues(registry: QueueRegistry) -> None:
    """Adds queues that a worker consumes, ours or another system's. It comes before `activate`."""


# These run in a client, and in a server that submits for its caller. What they raise fails the
# submit or the request.


@hookspec
def before_submit(submission: Submission) -> None:
    """Changes `submission.job`, or raises `InvalidJob` to refuse it. It may block.

    It runs in the client for a job from Python or the CLI, and in the server for one from HTTP
    or `jobs.submit`. Bare publishes, steps and ticks do not pass here.
    """


@hookspec
def wrap_publish(publish: Publish) -> AbstractContextManager[object] | None:
    """Returns a context manager that is open from the publish of a submit until its confirm.

    It may set the jobs' headers as it enters. It sees a failed submit's exception, but cannot
    suppress it, and what it raises as it exits is only logged. It may run on an event loop, so it
    must not block.
    """


@hookspec
def request_headers() -> Mapping[str, str] | None:
    """Returns headers for `request` or `submit_run`. It is called in the caller's context."""


# These run in a worker. What they raise fails the attempt.


@hookspec
def wrap_attempt(execution: Execution) -> AbstractContextManager[object] | None:
    """Returns a context manager around a whole attempt, in the worker's own process.

    It may set `execution.headers` as it enters. No exception passes through it: it reads
    `execution.error` as it exits, which also tells of a timeout or of a child that died.
    """


@hookspec
def wrap_execution(execution: Execution) -> AbstractContextManager[object] | None:
    """Returns a context manager around the task, in the thread, task or process that runs it."""


# These run in the server. What they raise is logged. The first two run inside a transaction, so
# they must not block, and a transaction that is tried again repeats the call.


@hookspec
def before_tick(tick: Tick) -> None:
    """Called before a schedule starts a job. It may set `tick.traceparent`."""


@hookspec
def before_run(run: Run) -> None:
    """Called before a run starts or resumes. It may set `run.traceparent`."""


@hookspec
def after_run(run: Run) -> None:
    """Called once the end of a run is committed, perhaps in another server than its start."""


# These only observe: what they raise is logged. Apart from the worker's start and stop and
# `on_start`, they run in order on one thread, in the worker for the outcomes that it produces and
# in the server for the rest. A crash may lose or repeat a call.


@hookspec
def on_start(event: JobEvent) -> None:
    """Just before an attempt, which waits for it."""


@hookspec
def on_success(event: JobEvent) -> None:
    """A job succeeded."""


@hookspec
def on_failure(event: JobEvent) -> None:
    """An attempt failed, or could not be made. `on_retry` or `on_dead_letter` follows."""


@hookspec
def on_retry(event: JobEvent) -> None:
    """A job will run again at `event.retry_at`."""


@hookspec
def on_dead_letter(event: JobEvent) -> None:
    """A job failed for good."""


@hookspec
def on_cancel(event: JobEvent) -> None:
    """A job ended as cancelled."""


@hookspec
def on_run_finished(run: RunStatus) -> None:
    """A run succeeded, failed or was cancelled. `run.steps` has its first 1,000 steps."""


@hookspec
def on_worker_start(worker: WorkerInfo) -> None:
    """Before a worker's first job."""


@hookspec
def on_worker_stop(worker: WorkerInfo) -> None:
    """After its last job, and after the other observers' last calls."""
