"""The public API for plugins."""

from broker_sched.hooks.specs import Executor, WorkerInfo, hookimpl
from broker_sched.tasks.execution import Execution

__all__ = ["Execution", "Executor", "WorkerInfo", "hookimpl"]
