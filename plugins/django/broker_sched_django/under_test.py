"""What differs under test, in the test's own process and in the child processes of its worker."""

import functools
import json
import os
import sys
from typing import Any

from django.db import connections
from django.db.backends.signals import connection_created

from broker_sched import ConfigError

_HANDOVER = "BROKER_SCHED_DJANGO_TEST"
"""Tells the child processes of a worker inside a test what they cannot read in the settings."""
_ADDRESS = ("NAME", "HOST", "PORT", "USER", "PASSWORD")


def is_active() -> bool:
    """Whether Django's test environment is set up, as by `manage.py test` or pytest-django."""
    # Its one public trace, `mail.outbox`, also appears wherever the locmem backend sends a mail.
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


def current_names() -> dict[str, str]:
    """The name of each database, by alias."""
    return {alias: str(each.get("NAME")) for alias, each in connections.settings.items()}


@functools.cache
def real_names() -> dict[str, str]:
    """The names as the settings give them. The first call must come before any test runner."""
    return current_names()


def replaced_names() -> dict[str, str]:
    """The names of the test databases that a test runner has put in place of real ones."""
    if not is_active():
        return {}
    names = current_names()
    return {
        alias: names[alias]
        for alias, real in real_names().items()
        if names.get(alias, real) != real
    }


def hand_over(broker: dict[str, str]) -> None:
    """Makes later child processes use this test's databases, and these broker settings."""
    databases = {
        alias: {key: str(connections.settings[alias].get(key) or "") for key in _ADDRESS}
        for alias in replaced_names()
        if not (connections[alias].vendor == "sqlite" and connections[alias].is_in_memory_db())
    }
    os.environ[_HANDOVER] = json.dumps({"databases": databases, "broker": broker})


def end_handover() -> None:
    os.environ.pop(_HANDOVER, None)


def broker_settings() -> dict[str, str]:
    """While a test's worker runs, the settings that override the project's."""
    broker: dict[str, str] = json.loads(os.environ.get(_HANDOVER, "{}")).get("broker", {})
    return broker


def join_parent() -> None:
    """Enters the parent's test, if there is one. Call it before `django.setup()`."""
    if _HANDOVER not in os.environ:
        return
    from django.test.utils import setup_test_environment

    real_names()
    for alias, address in json.loads(os.environ[_HANDOVER])["databases"].items():
        connections.settings[alias].update(address)
    connection_created.connect(_refuse_real_database)
    setup_test_environment(debug=False)


def _refuse_real_database(connection: Any, **_: Any) -> None:
    if connection.alias not in replaced_names():
        connection.close()
        raise ConfigError(
            f"this job runs in a child process of a test, which has no test database "
            f"{connection.alias!r} to share: ask for django_db(transaction=True), and on SQLite "
            'give the database a file with "TEST": {"NAME": ...}'
        )
