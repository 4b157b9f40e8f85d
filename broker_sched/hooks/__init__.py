"""The public API for plugins."""

from broker_sched.hooks.queues import ForeignMessage, QueueRegistry
from broker_sched.hooks.specs import Executor, hookimpl
from broker_sched.hooks.subjects import (
    JobEvent,
    OutgoingJob,
    Publish,
    Run,
    Submission,
    TaskRegistry,
    Tick,
    WorkerInfo,
)
from broker_sched.model.masking import mask
from broker_sched.tasks.execution import Execution

__all__ = [
    "Execution",
    "Executor",
    "ForeignMessage",
    "JobEvent",
    "OutgoingJob",
    "Publish",
    "QueueRegistry",
    "Run",
    "Submission",
    "TaskRegistry",
    "Tick",
    "WorkerInfo",
    "hookimpl",
    "mask",
]
