"""Collects what the built-in, installed and given plugins supply."""

from collections.abc import Callable, Iterable
from importlib.metadata import entry_points

import pluggy

from broker_sched.hooks import specs
from broker_sched.model.errors import ConfigError


def load_plugins(given: Iterable[object]) -> pluggy.PluginManager:
    manager = pluggy.PluginManager(specs.PROJECT)
    manager.add_hookspecs(specs)
    try:
        for plugin in given:
            manager.register(plugin)
        for entry in entry_points(group=specs.PROJECT):
            try:
                plugin = entry.load()
            except Exception as error:
                raise ConfigError(f"plugin {entry.name!r} does not import: {error}") from error
            if not manager.is_registered(plugin):
                manager.register(plugin, entry.name)
        manager.check_pending()  # Otherwise pluggy accepts a misspelt hook.
    except pluggy.PluginValidationError as error:
        raise ConfigError(f"a plugin does not fit the hooks: {error}") from None
    return manager


def executor_classes(manager: pluggy.PluginManager) -> dict[str, Callable[[], specs.Executor]]:
    classes: dict[str, Callable[[], specs.Executor]] = {}
    for supplied in manager.hook.executors():
        for name in supplied.keys() & classes.keys():
            raise ConfigError(f"two plugins supply an executor named {name!r}")
        classes |= supplied
    return classes
