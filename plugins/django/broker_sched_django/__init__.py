"""broker-sched as a Django app. `app` is the project's `App`, made from Django's settings."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from broker_sched_django.project import app

__all__ = ["app"]

if not TYPE_CHECKING:
    # Made on first use, since Django and pytest import this package before the project is set up.
    def __getattr__(name: str) -> object:
        if name != "app":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.project").app
