"""What a worker needs from an app: its tasks, its hooks and its plugins."""

import asyncio
import collections
import contextlib
import importlib
import inspect
import logging
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from broker_sched.model.errors import BrokerSchedError, ConfigError
from broker_sched.model.job import DEFAULT_QUEUE
from broker_sched.model.limits import Limit, permits_of
from broker_sched.model.schedule import Schedule
from broker_sched.protocol.fleet import DeclaredLimit, TaskRoute
from broker_sched.tasks.callables import named_part
from broker_sched.tasks.definition import TaskDefinition
from broker_sched.tasks.origin import Origin

log = logging.getLogger(__name__)

Hook = Callable[[], Any]
RunCoroutine = Callable[[Coroutine[Any, Any, Any]], Any]


class Registry:
    def __init__(
        self,
        include: Sequence[str],
        plugins: Sequence[object],
        check_module: Callable[[ModuleType], None],
    ) -> None:
        self._check_module = check_module
        self.tasks: dict[str, TaskDefinition] = {}
        self.schedules: dict[str, Schedule] = {}
        self.plugins = plugins
        self.further_queues: Sequence[str] = ()
        """Those that the app lists, whether or not a task names them."""
        self.is_under_test = False
        self.load_hooks: list[Hook] = []
        self.start_hooks: list[Hook] = []
        self.stop_hooks: list[Hook] = []
        self._include = include
        self._limits: dict[str, dict[str, Limit]] = {}
        """By the limit's name, and then by the name of the task that gives it."""
        self._origins: dict[tuple[str, str], Origin] = {}

    def add(self, task: TaskDefinition) -> None:
        first = self.tasks.get(task.name)
        is_repeat = self._is_repeat("task", task.name)
        if first and not (is_repeat and _name(first.function) == _name(task.function)):
            raise ConfigError(
                f"two tasks are named {task.name!r}: {_place(first)} and {_place(task)}"
            )
        for limit in first.limits if first else ():
            self._limits[limit.name].pop(task.name, None)
        for limit in task.limits:
            givers = self._limits.setdefault(limit.name, {})
            other = next(iter(givers.values()), limit)
            # A cell that is run again changes a shared limit one task at a time.
            if permits_of(limit, None) != permits_of(other, None) and not first:
                raise ConfigError(f"two limits named {limit.name!r} differ: {other} and {limit}")
            givers[task.name] = limit
        self.tasks[task.name] = task

    def add_schedule(self, schedule: Schedule) -> None:
        if not self._is_repeat("schedule", schedule.name) and schedule.name in self.schedules:
            raise ConfigError(f"two schedules are named {schedule.name!r}")
        self.schedules[schedule.name] = schedule

    def add_hook(self, hooks: list[Hook], hook: Hook) -> None:
        """Adds a start or stop hook, in place of an earlier run's definition of it."""
        place = _place_of(hook)
        is_repeat = self._is_repeat("start" if hooks is self.start_hooks else "stop", place)
        if is_repeat and inspect.isfunction(hook) and "<" not in hook.__qualname__:
            hooks[:] = [other for other in hooks if _place_of(other) != place]
        hooks.append(hook)

    def _is_repeat(self, kind: str, name: str) -> bool:
        """Notes a definition, and returns whether it is an earlier one that is run again."""
        earlier, origin = self._origins.get((kind, name)), Origin.here()
        self._origins[kind, name] = origin
        return earlier is not None and origin.repeats(earlier)

    def add_plugin_tasks(self, tasks: Mapping[str, TaskDefinition]) -> None:
        """Adds the tasks of plugins, except where the app has its own task of the same name."""
        for name, task in tasks.items():
            self.tasks.setdefault(name, task)

    def queues(self) -> list[str]:
        named = (task.queue for task in list(self.tasks.values()))
        return sorted({DEFAULT_QUEUE, *self.further_queues, *named})

    def routes(self) -> dict[str, TaskRoute]:
        """The queue and priority of each task, by name."""
        tasks = list(self.tasks.values())
        return {task.name: TaskRoute(task.queue, int(task.priority)) for task in tasks}

    def limits(self) -> list[DeclaredLimit]:
        found, users = {}, collections.defaultdict(list)
        for task in list(self.tasks.values()):
            for each in task.limits:
                found[each.name] = each
                users[each.name].append(task.name)
        return [
            DeclaredLimit(
                name=name,
                concurrency=each.concurrency,
                rate=each.rate and " ".join(each.rate.split()),
                per=each.per,
                tasks=users[name],
            )
            for name, each in sorted(found.items())
        ]

    def load(self) -> None:
        """Imports the included modules and calls the load hooks, which register their tasks."""
        for module in self._include:
            with importing(module):
                self._check_module(importlib.import_module(module))
        while self.load_hooks:
            hook = self.load_hooks[0]
            try:
                _call(hook, asyncio.run)
            except BrokerSchedError:
                raise
            except Exception as error:
                raise ConfigError(
                    f"the load hook {_name(hook)} raised {type(error).__name__}: {error}"
                ) from error
            del self.load_hooks[0]

    def check(self) -> None:
        """Finds a hint that cannot work now, rather than at the task's first job."""
        for task in self.tasks.values():
            task.signature, task.known_paths  # noqa: B018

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
            is_in_src = Path("src", module.partition(".")[0]).is_dir()
            raise ConfigError(
                f"there is no module {module!r} in {Path.cwd()} or on the path"
                + ": it is in src/, so run `pip install -e .`" * is_in_src
            ) from None
        raise ConfigError(
            f"module {module!r} does not import: {type(error).__name__}: {error}"
        ) from error


def _call(hook: Hook, run: RunCoroutine) -> None:
    if inspect.iscoroutine(returned := hook()):
        run(returned)


def _name(function: Any) -> str:
    return str(getattr(named_part(function), "__qualname__", ""))


def _place_of(function: Any) -> str:
    return f"{getattr(named_part(function), '__module__', None)}.{_name(function)}"


def _place(task: TaskDefinition) -> str:
    return "one without a function" if task.function is None else _place_of(task.function)
