"""Finds the built-in, installed and given plugins, and names those that are broken."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import pluggy

from broker_sched.hooks import specs
from broker_sched.model.errors import ConfigError, nearest
from broker_sched.settings import PREFIX, Settings

HOOKS = [name for name, value in vars(specs).items() if hasattr(value, f"{specs.PROJECT}_spec")]

Implementation = tuple[str, Callable[[Any], Any]]
"""A plugin's name, and its function for a hook, which takes the hook's one argument."""


@dataclass
class Plugin:
    name: str
    package: str | None = None
    version: str | None = None
    is_disabled: bool = False
    problem: str | None = None
    hooks: list[str] = field(default_factory=list)
    executors: dict[str, Callable[[], specs.Executor]] = field(default_factory=dict)


class Plugins:
    def __init__(
        self, settings: Settings, given: Iterable[object], built_in: Mapping[str, object] = {}
    ) -> None:
        self.found: list[Plugin] = []
        self._inactive: set[str] = set()
        self._disabled = {name.lower() for name in settings.disabled_plugins}
        self._manager = pluggy.PluginManager(specs.PROJECT)
        self._manager.add_hookspecs(specs)
        for name, own in built_in.items():
            self._add(Plugin(name, "broker-sched", version()), _itself(own))
        for entry in _installed():
            origin = (entry.dist.name, entry.dist.version) if entry.dist else (None, None)
            self._add(Plugin(entry.name, *origin), entry.load)
        for each in given:
            self._add(Plugin(getattr(each, "__name__", type(each).__name__)), _itself(each))

    def checked(self) -> "Plugins":
        """Going on without a broken plugin could skip a check that somebody relies on."""
        for plugin in self.found:
            if plugin.problem is not None:
                raise ConfigError(
                    f"plugin {plugin.name!r} {plugin.problem}\nMend it, or turn it off with "
                    f"{PREFIX}DISABLED_PLUGINS={plugin.name}"
                )
        return self

    def activate(self, role: str) -> None:
        """Calls the `activate` hooks. `implementations` then leaves out the plugins that decline."""
        for found in self._manager.hook.activate.get_hookimpls():
            if not _with_argument(found.function, found.argnames)(role):
                self._inactive.add(found.plugin_name)

    def executors(self) -> dict[str, Callable[[], specs.Executor]]:
        return {name: make for plugin in self.found for name, make in plugin.executors.items()}

    def implementations(self, hook: str) -> list[Implementation]:
        """In pluggy's order. Called one by one, since pluggy stops at the first that raises."""
        return [
            (found.plugin_name.partition(" ")[2], _with_argument(found.function, found.argnames))
            for found in reversed(getattr(self._manager.hook, hook).get_hookimpls())
            if found.plugin_name not in self._inactive
        ]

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
        if inspect.isclass(loaded):
            return "is a class: give a module or an instance"
        try:
            # Numbered, since two instances of one class are two plugins.
            self._manager.register(loaded, f"{len(self.found)} {plugin.name}")
        except pluggy.PluginValidationError as error:
            return f"does not fit a hook: {' '.join(str(error).split()[3:])}"
        for hook in self._manager.get_hookcallers(loaded) or ():
            for found in (each for each in hook.get_hookimpls() if each.plugin is loaded):
                if hook.name not in HOOKS and found.optionalhook:
                    continue  # It is for a later version.
                if problem := _misfit(hook.name, found) or self._take(plugin, hook.name, found):
                    return problem
        if not plugin.hooks:
            for name in filter(lambda name: callable(getattr(loaded, name, None)), HOOKS):
                return f"has {name} without @hookimpl, so it would never be called"
        plugin.hooks.sort(key=HOOKS.index)
        return None

    def _take(self, plugin: Plugin, hook: str, found: pluggy.HookImpl) -> str | None:
        plugin.hooks.append(hook)
        if hook == "executors":
            try:
                plugin.executors = dict(found.function())  # type: ignore[call-overload]
            except Exception as error:
                return f"cannot list its executors: {type(error).__name__}: {error}"
            for other in self.found:
                for name in plugin.executors.keys() & other.executors.keys():
                    return f"supplies executor {name!r}, as plugin {other.name!r} does"
        return None


@functools.cache
def version() -> str:
    return metadata.version("broker-sched")


@functools.cache
def _installed() -> list[metadata.EntryPoint]:
    return sorted(metadata.entry_points(group=specs.PROJECT), key=lambda entry: entry.name)


def _misfit(hook: str, found: pluggy.HookImpl) -> str | None:
    if hook not in HOOKS:  # pluggy would accept it, and never call it.
        return f"has an unknown hook, {hook!r}{nearest(hook, HOOKS)}"
    if inspect.iscoroutinefunction(found.function):
        return f"has `async def {hook}`, but hooks are plain functions"
    if found.wrapper or found.hookwrapper or inspect.isgeneratorfunction(found.function):
        return f"has a generator as {hook}: use wrap_execution with @contextlib.contextmanager"
    return None


def _itself(plugin: object) -> Callable[[], object]:
    return lambda: plugin


def _with_argument(function: Callable[..., Any], names: Sequence[str]) -> Callable[[Any], Any]:
    return function if names else lambda _: function()
