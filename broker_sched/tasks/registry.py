"""What a worker needs from an app: its tasks, its hooks and its plugins."""

import contextlib
import importlib
import inspect
import logging
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from broker_sched.model.errors import BrokerSchedError, ConfigError
from broker_sched.model.job import DEFAULT_QUEUE
from broker_sched.model.limits import Limit, permits_of
from broker_sched.model.schedule import Schedule
from broker_sched.tasks.definition import TaskDefinition

log = logging.getLogger(__name__)

Hook = Callable[[], Any]
RunCoroutine = Callable[[Coroutine[Any, Any, Any]], Any]


class Registry:
    def __init__(self, include: Sequence[str], plugins: Sequence[object]) -> None:
        self.tasks: dict[str, TaskDefinition] = {}
        self.schedules: dict[str, Schedule] = {}
        self.plugins = plugins
        self._limits: dict[str, Limit] = {}
        self.start_hooks: list[Hook] = []
        self.stop_hooks: list[Hook] = []
        self._include = [include] if isinstance(include, str) else include

    def add(self, task: TaskDefinition) -> None:
        if first := self.tasks.get(task.name):
            raise ConfigError(
                f"two tasks are named {task.name!r}: {_place(first)} and {_place(task)}"
            )
        for limit in task.limits:
            other = self._limits.setdefault(limit.name, limit)
            if permits_of(limit, None) != permits_of(other, None):
                raise ConfigError(f"two limits named {limit.name!r} differ: {other} and {limit}")
        self.tasks[task.name] = task

    def add_plugin_tasks(self, tasks: Mapping[str, TaskDefinition]) -> None:
        """Adds the tasks of plugins, except where the app has its own task of the same name."""
        for name, task in tasks.items():
            self.tasks.setdefault(name, task)

    def queues(self) -> list[str]:
        return sorted({DEFAULT_QUEUE, *(task.queue for task in list(self.tasks.values()))})

    def load(self) -> None:
        """Imports the included modules, which register their tasks."""
        for module in self._include:
            with importing(module):
                importlib.import_module(module)

    def check(self) -> None:
        """Finds a hint that cannot work now, rather than at the task's first job."""
        for task in self.tasks.values():
            task.signature  # noqa: B018

    def run_start_hooks(self, run: RunCoroutine) -> None:
        """Calls plain hooks on this thread, and gives `async def` hooks to `run`."""
        for hook in self.start_hooks:
            try:
                _call(hook, run)
            except Exception as error:
                raise ConfigError(
                    f"the worker start hook {_name(hook)} raised {type(error).__name__}: {error}"
                ) from error

    def run_stop_hooks(self, run: RunCoroutine) -> None:
        for hook in reversed(self.stop_hooks):
            try:
                _call(hook, run)
            except Exception:
                log.exception("the worker stop hook %s failed", _name(hook))


@contextlib.contextmanager
def importing(module: str) -> Iterator[None]:
    """Turns whatever the import of a user's module raises into a `ConfigError`."""
    try:
        yield
    except BrokerSchedError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise ConfigError(
                f"there is no module {module!r} in {Path.cwd()} or on the path"
            ) from None
        raise ConfigError(
            f"module {module!r} does not import: {type(error).__name__}: {error}"
        ) from error


def _call(hook: Hook, run: RunCoroutine) -> None:
    if inspect.iscoroutine(returned := hook()):
        run(returned)


def _name(function: object) -> str:
    return getattr(function, "__qualname__", None) or repr(function)


def _place(task: TaskDefinition) -> str:
    if task.function is None:
        return "one without a function"
    return f"{task.function.__module__}.{_name(task.function)}"
