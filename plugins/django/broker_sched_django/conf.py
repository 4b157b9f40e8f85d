"""Reads the setting `BROKER_SCHED`."""

import contextlib
import difflib
import importlib.util
import inspect
import pkgutil
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from broker_sched import App, Blueprint, Client, ConfigError
from broker_sched_django import under_test
from broker_sched_django.connections import DjangoConnections
from broker_sched_django.isolation import DjangoTestIsolation

APP = "broker_sched_django.main:app"
HAS_TASKS_API = importlib.util.find_spec("django.tasks") is not None

_LISTS = ("INCLUDE", "EXCLUDE", "PLUGINS", "QUEUES", "INHERIT_META")
_TASK_DEFAULTS = ("QUEUE", "PRIORITY", "RETRY", "TIMEOUT")
_TEXTS = ("NAME", "APP_FACTORY")
_APP_KEYS = (*_TEXTS, *_LISTS, *_TASK_DEFAULTS)
"""These describe the app. Any other key is one of broker-sched's settings."""


class BadSetting(ImproperlyConfigured, ConfigError):
    """A mistake in Django's settings, which both Django and our commands know how to report."""


def read() -> dict[str, Any]:
    """The setting, without the keys that are None."""
    given = getattr(settings, "BROKER_SCHED", {})
    if not isinstance(given, Mapping):
        raise BadSetting(
            f'BROKER_SCHED is a dict, like {{"NAMESPACE": "shop"}}, not a {type(given).__name__}'
        )
    for key, value in given.items():
        if not isinstance(key, str) or not key.isupper():
            raise BadSetting(f"BROKER_SCHED has upper-case keys: write {str(key).upper()!r}")
        if key in _LISTS and value is not None and not _is_list_of_text(value):
            raise BadSetting(f'BROKER_SCHED["{key}"] is a list of strings, like ["a", "b"]')
        if key in _TEXTS and not isinstance(value, str | None):
            raise BadSetting(f'BROKER_SCHED["{key}"] is a string, not a {type(value).__name__}')
    return {key: value for key, value in given.items() if value is not None}


def make_app() -> App:
    given = read()
    factory = _imported("APP_FACTORY", given["APP_FACTORY"]) if "APP_FACTORY" in given else App
    plugins = [_plugin(path) for path in given.get("PLUGINS", ())]
    options = {
        "name": given.get("NAME", "django"),
        "include": [_included(path) for path in given.get("INCLUDE", ())],
        # The last is outermost, so the project's plugins get connections that are cleaned up.
        "plugins": [*plugins, DjangoTestIsolation(), DjangoConnections()],
        "queues": [*given.get("QUEUES", ()), *_queues_of_backends()],
        "inherit_meta": given.get("INHERIT_META", ()),
        "import_path": APP,
        **{key.lower(): given[key] for key in _TASK_DEFAULTS if key in given},
        **_core_settings(),
    }
    with _blaming_the_setting():
        app = factory(**options) if callable(factory) else None
    if not isinstance(app, App):
        raise BadSetting('BROKER_SCHED["APP_FACTORY"] must name a function that returns an App')
    return app


def check_values() -> None:
    """Raises for a bad value, which the app would find only at its first use."""
    with _blaming_the_setting():
        Client(**_core_settings())


def variables() -> dict[str, str]:
    """The settings as environment variables, for the commands that take no app."""
    check_values()
    return {f"BROKER_SCHED_{key.upper()}": _as_text(v) for key, v in _core_settings().items()}


def _core_settings() -> dict[str, Any]:
    given = {
        key.lower(): value.total_seconds() if isinstance(value, timedelta) else value
        for key, value in read().items()
        if key not in _APP_KEYS and value != ""  # Empty means unset, as in the environment.
    }
    return given | under_test.broker_settings()


def _as_text(value: Any) -> str:
    if isinstance(value, list | tuple | set | frozenset):
        return ",".join(value)
    return str(value.get_secret_value() if hasattr(value, "get_secret_value") else value)


def _is_list_of_text(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)


def _queues_of_backends() -> list[str]:
    if not HAS_TASKS_API:
        return []
    from broker_sched_django.backend import configured_backends

    return [queue for backend in configured_backends() for queue in backend.queues]


def _included(path: str) -> str | Blueprint:
    """A module's name, or the blueprint at `module:attribute`."""
    if ":" not in path:
        return path
    if not isinstance(found := _imported("INCLUDE", path), Blueprint):
        raise BadSetting(f'BROKER_SCHED["INCLUDE"]: {path!r} is no Blueprint')
    return found


def _plugin(path: str) -> object:
    found = _imported("PLUGINS", path)
    return found() if inspect.isclass(found) else found


def _imported(key: str, path: str) -> object:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        cause = str(error)
        if "broker_sched_django.project" in cause:
            cause = "it imports `app`, which needs it first; import `app` inside a function"
        raise BadSetting(f'BROKER_SCHED["{key}"]: cannot import {path!r}: {cause}') from error


@contextlib.contextmanager
def _blaming_the_setting() -> Iterator[None]:
    """Rewords broker-sched's errors, so that they name keys as Django's settings spell them."""
    try:
        yield
    except BadSetting:
        raise
    except ConfigError as error:
        raise BadSetting(_reworded(str(error))) from None


def _reworded(message: str) -> str:
    if unknown := re.match(r"unknown setting '([^']*)'(?:; did you mean '(\w+)')?", message):
        key = unknown[1].upper()
        close = difflib.get_close_matches(key, [*_APP_KEYS, (unknown[2] or "").upper()], n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        return f"BROKER_SCHED has an unknown key {key!r}{hint}"
    if bad := re.match(r"BROKER_SCHED_(\w+)(: .*)", message, re.DOTALL):
        return f'BROKER_SCHED["{bad[1]}"]{bad[2]}' if bad[1] in read() else message
    return f"BROKER_SCHED: {message}"
