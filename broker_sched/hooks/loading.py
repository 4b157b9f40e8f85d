"""Finds the built-in, installed and given plugins, and names those that are broken."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, Literal

import pluggy

from broker_sched.hooks import specs
from broker_sched.hooks.subjects import TaskRegistry
from broker_sched.model.errors import ConfigError, nearest
from broker_sched.settings import PREFIX, Settings
from broker_sched.tasks.definition import TaskDefinition

HOOKS = [name for name, value in vars(specs).items() if hasattr(value, f"{specs.PROJECT}_spec")]
# A plugin may be older than the other hooks, and use their names for something else.
_NEED_A_MARK = [
    hook
    for hook in HOOKS
    if hook.startswith("on_") or hook in ("executors", "before_submit", "wrap_execution")
]

# The built-in plugins are no entry points, since a stale editable install would lose those.
_LOADED_FIRST = {
    "functions": "broker_sched.executors.functions",
    "http": "broker_sched.builtin.http.plugin",
}
# pluggy calls the latest plugin first, so the wrappers of all others run inside the job's spans.
_LOADED_LAST = {"tracing": "broker_sched.builtin.tracing.plugin"}

Implementation = tuple[str, Callable[[Any], Any]]
"""A plugin's name, and its function for a hook, which takes the hook's one argument."""


@dataclass
class Plugin:
    """What `broker-sched plugins` shows of one plugin."""

    name: str
    package: str | None = None
    version: str | None = None
    is_disabled: bool = False
    problem: str | None = None
    """Why the plugin is broken, as the end of a sentence that begins with its name."""
    hooks: list[str] = field(default_factory=list)
    executors: dict[str, Callable[[], specs.Executor]] = field(default_factory=dict)


class Plugins:
    """The plugins of one worker, child process, server or client."""

    def __init__(self, settings: Settings, given: Iterable[object]) -> None:
        self.found: list[Plugin] = []
        self._disabled = {name.lower() for name in settings.disabled_plugins}
        self._manager = pluggy.PluginManager(specs.PROJECT)
        self._manager.add_hookspecs(specs)
        self._active: dict[str, Plugin] = {}
        """The plugins whose hooks are called, by the name under which pluggy knows them."""
        self._add_built_in(_LOADED_FIRST)
        for entry in _installed():
            plugin = Plugin(entry.name)
            if entry.dist is not None:
                plugin.package = entry.dist.name
                plugin.version = entry.dist.version
            self._add(plugin, entry.load)
        for each in given:
            self._add_given(each)
        self._add_built_in(_LOADED_LAST)

    def checked(self) -> "Plugins":
        """Raises if a plugin is broken. Going on could skip a check that somebody relies on."""
        for plugin in self.found:
            if plugin.problem is not None:
                raise ConfigError(
                    f"plugin {plugin.name!r} {plugin.problem}\nMend it, or turn it off with "
                    f"{PREFIX}DISABLED_PLUGINS={plugin.name}"
                )
        return self

    def activate(self, role: Literal["worker", "server"]) -> None:
        """Calls the `activate` hooks. `implementations` then omits the plugins that declined."""
        for found in self._hookimpls("activate"):
            with blame(self._active[found.plugin_name].name, "activate"):
                has_work = _with_one_argument(found)(role)
            if has_work is False:
                del self._active[found.plugin_name]

    def executors(self) -> dict[str, Callable[[], specs.Executor]]:
        return {name: make for plugin in self.found for name, make in plugin.executors.items()}

    def tasks(self) -> dict[str, TaskDefinition]:
        """Calls the `register_tasks` hooks, and returns what they added, by name."""
        tasks: dict[str, TaskDefinition] = {}
        owners: dict[str, str] = {}
        for plugin, register_tasks in self.implementations("register_tasks"):
            added: list[TaskDefinition] = []
            with blame(plugin, "register_tasks"):
                register_tasks(TaskRegistry(added.append))
            for task in added:
                if task.name in tasks:
                    raise ConfigError(
                        f"plugin {plugin!r} adds task {task.name!r}, "
                        f"as plugin {owners[task.name]!r} does"
                    )
                tasks[task.name] = task
                owners[task.name] = plugin
        return tasks

    def implementations(self, hook: str) -> list[Implementation]:
        """Returns a hook's functions in pluggy's order, for the caller to call one by one.

        pluggy's own call would stop at the first function that raises, and not say whose it was.
        """
        return [
            (self._active[found.plugin_name].name, _with_one_argument(found))
            for found in self._hookimpls(hook)
        ]

    def functions(self, hook: str) -> list[Callable[[Any], Any]]:
        """`implementations` without the plugins' names."""
        return [function for _, function in self.implementations(hook)]

    def _hookimpls(self, hook: str) -> list[pluggy.HookImpl]:
        registered = getattr(self._manager.hook, hook).get_hookimpls()
        return [found for found in reversed(registered) if found.plugin_name in self._active]

    def _add_built_in(self, modules: dict[str, str]) -> None:
        for name, module in modules.items():
            plugin = Plugin(name, package="broker-sched", version=version())
            self._add(plugin, functools.partial(importlib.import_module, module))

    def _add_given(self, given: object) -> None:
        self._add(Plugin(getattr(given, "__name__", type(given).__name__)), lambda: given)

    def _add(self, plugin: Plugin, load: Callable[[], object]) -> None:
        plugin.is_disabled = plugin.name.lower() in self._disabled
        if not plugin.is_disabled:
            try:
                loaded = load()
            except (Exception, SystemExit) as error:
                plugin.problem = f"does not import: {type(error).__name__}: {error}"
            else:
                if self._manager.is_registered(loaded):  # It is both installed and given.
                    return
                plugin.problem = self._register(plugin, loaded)
        self.found.append(plugin)

    def _register(self, plugin: Plugin, loaded: object) -> str | None:
        """Makes the plugin active, or returns its problem."""
        if inspect.isclass(loaded):
            return "is a class: give a module or an instance"
        # Numbered, since two instances of one class are two plugins.
        unique_name = f"{len(self.found)} {plugin.name}"
        try:
            self._manager.register(loaded, unique_name)
        except pluggy.PluginValidationError as error:
            without_name = str(error).split()[3:]
            return f"does not fit a hook: {' '.join(without_name)}"
        for hook, found in self._hooks_of(loaded):
            if hook not in HOOKS and found.optionalhook:
                continue  # It is for a later version.
            if problem := _problem_with_hook(hook, found):
                return problem
            plugin.hooks.append(hook)
            if hook == "executors" and (problem := self._read_executors(plugin, found)):
                return problem
        if not plugin.hooks:
            unmarked = [hook for hook in _NEED_A_MARK if callable(getattr(loaded, hook, None))]
            if unmarked:
                return f"has {unmarked[0]} without @hookimpl, so it would never be called"
        plugin.hooks.sort(key=HOOKS.index)
        self._active[unique_name] = plugin
        return None

    def _hooks_of(self, loaded: object) -> list[tuple[str, pluggy.HookImpl]]:
        return [
            (hook.name, found)
            for hook in self._manager.get_hookcallers(loaded) or ()
            for found in hook.get_hookimpls()
            if found.plugin is loaded
        ]

    def _read_executors(self, plugin: Plugin, found: pluggy.HookImpl) -> str | None:
        """Fills in `plugin.executors`, and returns the problem with them if there is one."""
        try:
            plugin.executors = dict(found.function())  # type: ignore[call-overload]
        except Exception as error:
            return f"cannot list its executors: {type(error).__name__}: {error}"
        for other in self.found:
            if shared := plugin.executors.keys() & other.executors.keys():
                return f"supplies executor {min(shared)!r}, as plugin {other.name!r} does"
        return None


@contextlib.contextmanager
def blame(plugin: str, hook: str) -> Iterator[None]:
    """Turns a hook's exception into a `ConfigError` that names the plugin, unless it is one."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        raise hook_failed(plugin, hook, error) from error


def hook_failed(plugin: str, hook: str, error: Exception) -> ConfigError:
    return ConfigError(f"plugin {plugin!r} failed in {hook}: {type(error).__name__}: {error}")


@functools.cache
def version() -> str:
    return metadata.version("broker-sched")


@functools.cache
def _installed() -> list[metadata.EntryPoint]:
    return sorted(metadata.entry_points(group=specs.PROJECT), key=lambda entry: entry.name)


def _problem_with_hook(hook: str, found: pluggy.HookImpl) -> str | None:
    if hook not in HOOKS:  # pluggy would accept it, and never call it.
        return f"has an unknown hook, {hook!r}{nearest(hook, HOOKS)}"
    if inspect.iscoroutinefunction(found.function):
        return f"has `async def {hook}`, but hooks are plain functions"
    if inspect.isasyncgenfunction(inspect.unwrap(found.function)):
        return f"has `async def {hook}`: use a plain `def` with @contextlib.contextmanager"
    if found.wrapper or found.hookwrapper or inspect.isgeneratorfunction(found.function):
        wrapping = hook if hook.startswith("wrap_") else "wrap_execution"
        return f"has a generator as {hook}: use {wrapping} with @contextlib.contextmanager"
    return None


def _with_one_argument(found: pluggy.HookImpl) -> Callable[[Any], Any]:
    """Returns a function that takes the hook's argument, which a plugin is free to leave out."""
    function = found.function
    return function if found.argnames else lambda _: function()
