"""What a worker and its child process say to each other, one line of JSON at a time."""

from datetime import datetime
from typing import Any

import msgspec

from broker_sched.model import codec
from broker_sched.model.job import Job
from broker_sched.model.outcome import Outcome, Progress
from broker_sched.tasks.loading import Locator


class Setup(msgspec.Struct, kw_only=True):
    """The first frame: what the child needs to load the same app as its worker."""

    locator: Locator
    path: list[str]
    argv: list[str]
    max_result_size: int
    log_level: str
    log_format: str
    disabled_plugins: tuple[str, ...]


class ChildRequest(msgspec.Struct, kw_only=True):
    """A job for the child to run."""

    job: Job
    id: str
    queue: str
    number: int
    max_retries: int
    tick: datetime | None
    headers: dict[str, Any]


class ChildReply(msgspec.Struct, omit_defaults=True):
    """What the child sends back. With nothing set, it says that the child is ready."""

    progress: Progress | None = None
    outcome: Outcome | None = None


def encode(frame: Any) -> bytes:
    return codec.encode(frame) + b"\n"
