"""The system check of `BROKER_SCHED`. The backend for the Tasks API checks its own options."""

import importlib
from typing import Any

from django.conf import settings
from django.core import checks


def check_settings(**_: Any) -> list[checks.CheckMessage]:
    from broker_sched_django import conf  # A web process that never submits should not pay for it.

    try:
        conf.check_values()
        importlib.import_module("broker_sched_django.project")  # It makes the app.
    except conf.BadSetting as error:
        return [checks.Error(str(error), id="broker_sched.E001")]
    return [
        checks.Warning(
            f"The setting {name} has no effect.",
            hint=f'Write BROKER_SCHED = {{"{key}": ...}}, or set it as an environment variable.',
            id="broker_sched.W001",
        )
        for name in dir(settings)
        if (key := name.removeprefix("BROKER_SCHED_")) != name and key not in conf.read()
    ]
