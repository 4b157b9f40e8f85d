"""The hooks that a plugin can implement, and the types that they exchange."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import pluggy

from broker_sched.settings import Settings
from broker_sched.tasks.execution import Execution
from broker_sched.tasks.loading import Locator

PROJECT = "broker_sched"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


class WorkerInfo:
    """The worker that starts an executor."""

    def __init__(
        self, name: str, concurrency: int, settings: Settings, locator: Locator | None
    ) -> None:
        self.name = name
        self.concurrency = concurrency
        """The most calls to `run` that are under way at once."""
        self._settings = settings
        self._locator = locator


class Executor(Protocol):
    """A strategy for running jobs. Its methods share a loop that owns no connection."""

    async def start(self, worker: WorkerInfo) -> None:
        """Called before the worker takes its first job."""

    async def run(self, execution: Execution) -> Any:
        """Returns the job's result, or raises to fail the attempt.

        A timeout, or the end of the grace period, cancels this call: stop the work then.
        """

    async def stop(self) -> None:
        """Called after the last `run` has ended."""


@hookspec
def executors() -> Mapping[str, Callable[[], Executor]]:  # type: ignore[empty-body]
    """Executor classes, by the name that a task gives as `executor=`."""
