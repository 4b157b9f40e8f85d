"""Finds the modules that define the project's tasks."""

import importlib
from types import ModuleType

from django.apps import apps
from django.utils.module_loading import module_has_submodule

from broker_sched import BrokerSchedError, ConfigError
from broker_sched_django import conf


def import_modules() -> list[ModuleType]:
    """Imports the `tasks` module of each installed app, and the modules in `INCLUDE`."""
    given = conf.read()
    names = [
        f"{config.name}.tasks"
        for config in apps.get_app_configs()
        if module_has_submodule(config.module, "tasks")
    ]
    found = [_load(name) for name in names if name not in given.get("EXCLUDE", ())]
    return found + [importlib.import_module(n) for n in given.get("INCLUDE", ()) if ":" not in n]


def _load(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except BrokerSchedError:
        raise
    except Exception as error:
        raise ConfigError(
            f"module {name!r} does not import: {type(error).__name__}: {error}\n"
            'Mend it, or list it in BROKER_SCHED["EXCLUDE"]'
        ) from error
