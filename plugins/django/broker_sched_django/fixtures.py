"""The pytest plugin. Pytest imports it at every start, so it imports little."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import pytest


@pytest.fixture
def sched_relay(
    sched_settings: dict[str, Any], transactional_db: None
) -> Iterator[Callable[..., None]]:
    """`sched_relay()` forwards the test database's outbox until the test ends."""
    from broker_sched_django import conf, outbox, under_test

    def start(database: str = "default") -> None:
        if database not in under_test.replaced_names():  # It would take the real jobs away.
            pytest.fail(f"sched_relay needs a test database, and {database!r} is none")
        own = {f"BROKER_SCHED_{name.upper()}": value for name, value in sched_settings.items()}
        env = os.environ | conf.variables() | own | outbox.variables(database)
        command = [sys.executable, "-P", "-m", "broker_sched", "outbox", "relay"]
        relay = relays.enter_context(subprocess.Popen(command, env=env))
        relays.callback(relay.terminate)

    with contextlib.ExitStack() as relays:
        yield start
