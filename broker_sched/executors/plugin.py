"""The plugins that every worker and its children load."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from broker_sched.builtin.http.plugin import HTTP, HttpExecutor
from broker_sched.executors.coroutine import AsyncioExecutor
from broker_sched.executors.process.pool import ProcessExecutor
from broker_sched.executors.thread import ThreadExecutor
from broker_sched.hooks import Execution, Executor, hookimpl
from broker_sched.hooks.loading import Plugins
from broker_sched.settings import Settings
from broker_sched.tasks.definition import ASYNCIO, PROCESS, THREAD
from broker_sched.tasks.execution import Wrapper
from broker_sched.tasks.registry import Registry

if TYPE_CHECKING:
    from broker_sched.builtin.tracing.spans import Spans


class _Supplier:
    def __init__(self, classes: dict[str, Callable[[], Executor]]) -> None:
        self._classes = classes

    @hookimpl
    def executors(self) -> dict[str, Callable[[], Executor]]:
        return self._classes


_BUILT_IN = {
    "functions": _Supplier(
        {ASYNCIO: AsyncioExecutor, THREAD: ThreadExecutor, PROCESS: ProcessExecutor}
    ),
    HTTP: _Supplier({HTTP: HttpExecutor}),
}


def all_plugins(settings: Settings, registry: Registry) -> Plugins:
    return Plugins(settings, registry.plugins, _BUILT_IN)


def wrappers(plugins: Plugins, spans: "Spans | None") -> list[Wrapper]:
    """Tracing is outermost, so that the others see the job's span."""
    found: list[Wrapper] = [function for _, function in plugins.implementations("wrap_execution")]
    if spans is None:
        return found

    @contextlib.contextmanager
    def traced(execution: Execution) -> Iterator[None]:
        job = execution.job
        step = execution._step
        name = f"{job.task} [{step}]" if step else job.task
        with spans.continuing(execution._trace), spans.current(name, {}):
            yield

    return [traced, *found]
