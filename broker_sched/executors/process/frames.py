"""What a worker and its child process say to each other, one line of JSON at a time."""

from datetime import datetime
from typing import Any

import msgspec

from broker_sched.model import codec
from broker_sched.model.job import Job
from broker_sched.model.job_log import Line
from broker_sched.model.outcome import Outcome, Progress
from broker_sched.tasks.context import Stretch
from broker_sched.tasks.loading import Locator

CANCEL = b"\n"
"""Tells a child that its durable function is cancelled. Any other job is killed instead."""


class Setup(msgspec.Struct, kw_only=True):
    """The first frame: what the child needs to load the same app as its worker."""

    locator: Locator
    path: list[str]
    argv: list[str]
    max_result_size: int
    log_level: str
    log_format: str
    disabled_plugins: tuple[str, ...]


class ChildJob(msgspec.Struct, kw_only=True):
    job: Job
    id: str
    queue: str
    number: int
    max_retries: int
    tick: datetime | None
    shard: tuple[int, int] | None
    headers: dict[str, Any]
    stretch: Stretch | None


class ChildRequest(msgspec.Struct):
    """A job for the child to run, or a batch of jobs."""

    jobs: list[ChildJob]
    is_batch: bool


class ChildReply(msgspec.Struct, omit_defaults=True):
    """What the child sends back. With nothing set, it says that the child is ready."""

    progress: Progress | None = None
    logged: Line | None = None
    waits: int = 0
    """1 as the task begins to wait for another job, and -1 after."""
    has_claimed: bool = False
    """Whether a durable function has got its journal."""
    outcome: Outcome | None = None


def encode(frame: Any) -> bytes:
    return codec.encode(frame) + b"\n"
