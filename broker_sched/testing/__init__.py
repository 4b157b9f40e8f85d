"""A kit for testing tasks, the code that submits them, and executors."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from broker_sched.testing.capturing import Capture
    from broker_sched.testing.conformance import ExecutorSuite
    from broker_sched.testing.running import run_job, run_job_async

__all__ = ["Capture", "ExecutorSuite", "run_job", "run_job_async"]

# Imported on first use, since pytest imports this package at every start.
_HOMES = {
    "Capture": "capturing",
    "ExecutorSuite": "conformance",
    "run_job": "running",
    "run_job_async": "running",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
