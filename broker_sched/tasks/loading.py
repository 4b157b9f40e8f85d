"""Finding an app by its `module:attribute`, in a command or in a child process."""

import importlib
import importlib.util
import sys
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType

import msgspec

from broker_sched.model.errors import ConfigError, nearest
from broker_sched.protocol.requests import SyncSchedules
from broker_sched.settings import Settings
from broker_sched.tasks.callables import innermost
from broker_sched.tasks.definition import MAIN_IN_CHILD
from broker_sched.tasks.registry import Registry, importing

BARE_APP = "broker_sched.bare:app"

_LOADING = ContextVar("broker_sched.loading", default=False)
_replaced_mains: list[ModuleType] = []
"""Keeps the module that is running alive."""


class BaseApp:
    """An `App`, as the layers below it see one."""

    name: str | None
    _registry: Registry
    _locator: "Locator | None" = None
    """Where the app says that it is. Otherwise `locate` searches for it."""

    @property
    def _settings(self) -> Settings:
        raise NotImplementedError


class Locator(msgspec.Struct):
    """How another process gets hold of the same app."""

    module: str
    attribute: str
    script: str | None = None
    """The file, if the module is the script that is running."""


def parse(spec: str) -> Locator:
    """Reads `module:attribute`. It also takes `pkg/tasks.py:app`, and `tasks` for `tasks:app`."""
    module, _, attribute = (part.strip() for part in spec.partition(":"))
    module = module.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not all(module.split(".")):
        raise ConfigError(f"APP must be module:attribute, like tasks:app, not {spec!r}")
    return Locator(module, attribute or "app")


def load(locator: Locator) -> BaseApp:
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    token = _LOADING.set(True)
    try:
        with importing(locator.module):
            module = _import(locator)
    finally:
        _LOADING.reset(token)
    app = getattr(module, locator.attribute, None)
    if not isinstance(app, BaseApp):
        apps = [name for name, value in vars(module).items() if isinstance(value, BaseApp)]
        raise ConfigError(
            f"module {locator.module!r} has no App named {locator.attribute!r}"
            + nearest(locator.attribute, apps)
        )
    app._registry.load()
    return app


def declared(app: BaseApp) -> SyncSchedules:
    """The request that brings the store's schedules in line with the app's.

    An app with no name goes by its module, or two apps would remove each other's schedules.
    """
    locator = None if app.name else locate(app)
    name = app.name or (locator.module if locator else "app")
    return SyncSchedules(name, list(app._registry.schedules.values()))


def is_loading() -> bool:
    """Whether the caller is code that runs because `load` imports its module."""
    return _LOADING.get()


def locate(app: BaseApp) -> Locator | None:
    """Finds the module that holds the app. None if there is none, as in a notebook."""
    if app._locator is not None:
        return app._locator
    functions = (task.function for task in app._registry.tasks.values())
    homes = [innermost(function).__module__ for function in functions if function]
    # If the script defines tasks, only running it again registers them.
    for name in [*sorted(homes, key=lambda home: home != "__main__"), *list(sys.modules)]:
        module = sys.modules.get(name)
        if (file := getattr(module, "__file__", None)) and Path(file).is_file():
            for attribute, value in list(vars(module).items()):
                if value is app and name != "__main__":
                    return Locator(name, attribute)
                if value is app:
                    spec = module and module.__spec__
                    return Locator(spec.name if spec else Path(file).stem, attribute, file)
    return None


def _import(locator: Locator) -> ModuleType:
    """Imports the module. A script is not named `__main__`, so its main block does not run."""
    if locator.script is None:
        return importlib.import_module(locator.module)
    module = ModuleType(MAIN_IN_CHILD)
    module.__file__ = locator.script
    if "." in locator.module:
        module.__spec__ = importlib.util.find_spec(locator.module)
        module.__package__ = locator.module.rpartition(".")[0]
    # Under both names, or `multiprocessing` would not find the script's functions.
    _replaced_mains.append(sys.modules["__main__"])
    sys.modules["__main__"] = sys.modules[MAIN_IN_CHILD] = module
    script = Path(locator.script)
    exec(compile(script.read_bytes(), script, "exec"), vars(module))
    return module
