"""Workers, queues and figures: the state of a whole namespace."""

from datetime import datetime
from typing import Annotated, Literal

import msgspec

from broker_sched.model.job import Name
from broker_sched.protocol.events import Count, Time

HEARTBEAT_SECONDS = 5
LOST_AFTER = 3 * HEARTBEAT_SECONDS + 1
MOST_LISTED = 1000


class Pause(msgspec.Struct):
    """The latest pause or resume of a queue."""

    queue: Name
    version: Annotated[int, msgspec.Meta(ge=1, le=2**62)]
    is_on: bool


class Heartbeat(msgspec.Struct, kw_only=True):
    """What a worker says of itself. The lists are cut at 1,000."""

    name: Name
    state: Literal["live", "draining", "stopped"]
    host: Name
    version: Name
    queues: list[Name]
    tasks: list[Name]
    slots: Count
    busy: Count
    running: list[Name]
    started_at: Time
    sent_at: Time
    holding: list[Name] | None = None
    """The queues of which it keeps a job without running it, or has just handed one back."""
    pauses: list[Pause] = []
    """What it has heard of its queues, which a restored database may have forgotten."""
    v: int = 1


class WorkerStatus(msgspec.Struct, kw_only=True):
    name: str
    state: str
    """`live`, `draining`, or `lost` after three missed heartbeats."""
    host: str
    version: str
    queues: list[str]
    tasks: list[str]
    slots: int
    busy: int
    running: list[str]
    started_at: datetime
    seen_at: datetime
    clock_skew: float
    """Seconds by which its clock is ahead of the server's."""


class QueueStatus(msgspec.Struct):
    name: str
    paused: bool
    counts: dict[str, int]
    """How many of its unfinished jobs are in each state."""
    depth: int | None
    """Messages that wait in the broker; null if it has no such queue, or cannot be asked."""
    workers: int = 0
    slots: int = 0
    busy: int = 0
    """How many slots of its workers are in use. Those may serve other queues too."""


class Point(msgspec.Struct):
    at: datetime
    succeeded: int = 0
    failed: int = 0
    retried: int = 0
    average_wait_time: float | None = None


class Stats(msgspec.Struct, kw_only=True):
    """`total` and `counts` are of the stored jobs; the rest covers the last `window` seconds."""

    total: int
    counts: dict[str, int]
    window: int
    succeeded: int
    failed: int
    retried: int
    success_rate: float | None
    """From 0 to 1, of the jobs that succeeded or failed; null if none did."""
    average_run_time: float | None
    average_wait_time: float | None
    series: list[Point]
    """The window in up to 60 equal parts, oldest first. The last is still filling."""


class Stall(msgspec.Struct):
    """A service of the server that has work, and has made no progress for this long."""

    service: str
    seconds: float
    cause: str


class ServerStatus(msgspec.Struct, kw_only=True):
    name: str
    version: str
    namespace: str
    database: str
    time: datetime
    is_connected: bool
    tracker_backlog: int | None
    """Messages that the broker holds for the tracker."""
    tracker_lag: float
    """The age in seconds of the oldest copy or event that is not recorded yet."""
    set_aside: int | None
    """How many messages, jobs, runs and schedules failed in the server. See `aside.list`."""
    stalls: list[Stall] = []
    refusing: list[str] = []
    """The queues that refuse the jobs which the server has released for them."""
    repairs: dict[str, int] = {}
    """What this server's rescuer has repaired since its start, by kind."""
