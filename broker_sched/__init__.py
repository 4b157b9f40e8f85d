"""A task scheduler on RabbitMQ. These names are public, and those of `hooks` and `testing`."""

import importlib
from typing import TYPE_CHECKING

from broker_sched.model.batch import Batch
from broker_sched.model.errors import (
    BrokerBlocked,
    BrokerSchedError,
    BrokerUnavailable,
    ConfigError,
    InvalidJob,
    JobCancelled,
    JobExpired,
    JobFailed,
    JobNotFound,
    JobSkipped,
    LossyValueWarning,
    RequestFailed,
    ResultTimeout,
    RunFailed,
    ServerUnavailable,
    SubmitUnconfirmed,
)
from broker_sched.model.journal import Cancelled, SignalTimeout, StepFailed
from broker_sched.model.priority import Priority
from broker_sched.model.retry import GiveUp, Retry, RetryLater, Skip, SoftTimeout
from broker_sched.model.states import State

if TYPE_CHECKING:
    from broker_sched.app import App
    from broker_sched.blueprint import Blueprint
    from broker_sched.client.aio import AsyncClient
    from broker_sched.client.handles import AsyncJobHandle, JobHandle
    from broker_sched.client.runs import AsyncRunHandle, RunHandle
    from broker_sched.client.sync import Client
    from broker_sched.durable.steps import AsyncSteps, Steps
    from broker_sched.logs import JobLogFilter
    from broker_sched.model.job import Job
    from broker_sched.model.limits import Limit
    from broker_sched.model.status import JobStatus, RunStatus
    from broker_sched.protocol.fleet import Stats
    from broker_sched.task import Task
    from broker_sched.tasks.context import CurrentJob, current_job
    from broker_sched.workflow import Step, Workflow

__all__ = [
    "App",
    "AsyncClient",
    "AsyncJobHandle",
    "AsyncRunHandle",
    "AsyncSteps",
    "Batch",
    "Blueprint",
    "BrokerBlocked",
    "BrokerSchedError",
    "BrokerUnavailable",
    "Cancelled",
    "Client",
    "ConfigError",
    "CurrentJob",
    "GiveUp",
    "InvalidJob",
    "Job",
    "JobCancelled",
    "JobExpired",
    "JobFailed",
    "JobHandle",
    "JobLogFilter",
    "JobNotFound",
    "JobSkipped",
    "JobStatus",
    "Limit",
    "LossyValueWarning",
    "Priority",
    "RequestFailed",
    "ResultTimeout",
    "Retry",
    "RetryLater",
    "RunFailed",
    "RunHandle",
    "RunStatus",
    "ServerUnavailable",
    "SignalTimeout",
    "Skip",
    "SoftTimeout",
    "State",
    "Stats",
    "Step",
    "StepFailed",
    "Steps",
    "SubmitUnconfirmed",
    "Task",
    "Workflow",
    "current_job",
]

# Imported on first use, so that `--help` is quick and a worker never loads aio-pika.
_HOMES = {
    "App": "app",
    "AsyncClient": "client.aio",
    "AsyncJobHandle": "client.handles",
    "AsyncRunHandle": "client.runs",
    "AsyncSteps": "durable.steps",
    "Blueprint": "blueprint",
    "Client": "client.sync",
    "CurrentJob": "tasks.context",
    "Job": "model.job",
    "JobHandle": "client.handles",
    "JobLogFilter": "logs",
    "JobStatus": "model.status",
    "Limit": "model.limits",
    "RunHandle": "client.runs",
    "RunStatus": "model.status",
    "Stats": "protocol.fleet",
    "Step": "workflow",
    "Steps": "durable.steps",
    "Task": "task",
    "Workflow": "workflow",
    "current_job": "tasks.context",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
