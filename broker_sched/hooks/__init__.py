"""The public API for plugins."""

from broker_sched.hooks.specs import Executor, hookimpl
from broker_sched.hooks.subjects import JobEvent, Submission, WorkerInfo
from broker_sched.model.masking import mask
from broker_sched.tasks.execution import Execution

__all__ = ["Execution", "Executor", "JobEvent", "Submission", "WorkerInfo", "hookimpl", "mask"]
