"""Workers, queues and figures: the state of a whole namespace."""

from datetime import datetime
from typing import Annotated, Literal

import msgspec

from broker_sched.model.job import DEFAULT_QUEUE, Name
from broker_sched.model.priority import Priority
from broker_sched.protocol.events import Count, Time

HEARTBEAT_SECONDS = 5
LOST_AFTER = 3 * HEARTBEAT_SECONDS + 1
MOST_LISTED = 1000

BLOCKED = "has no free slot, since all its jobs wait for the results of other jobs"
BLOCKED_FIX = (
    "if those need this worker, they never start. Use a workflow, or give them another queue "
    "with a worker of its own"
)
EARLY_RETRY_FIX = (
    "keep policies with message-ttl or expires away from the namespace's queues, and the "
    "workers' clocks in step"
)


class Pause(msgspec.Struct):
    """The latest pause or resume of a queue."""

    queue: Name
    version: Annotated[int, msgspec.Meta(ge=1, le=2**62)]
    is_on: bool


class TaskRoute(msgspec.Struct, frozen=True):
    """Where a task's jobs go, unless they say otherwise."""

    queue: Name = DEFAULT_QUEUE
    priority: Annotated[int, msgspec.Meta(ge=1, le=10)] = int(Priority.MEDIUM)


class DeclaredLimit(msgspec.Struct, frozen=True, omit_defaults=True):
    """A limit as the code has it."""

    name: Name
    concurrency: Count | None = None
    rate: Name | None = None
    per: str | None = None
    tasks: list[Name] = []
    """The tasks that have it."""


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
    """How many slots are in use. A batch takes one."""
    running: list[Name]
    started_at: Time
    sent_at: Time
    holding: list[Name] | None = None
    """The queues of which it keeps a job without running it, or has just handed one back."""
    pauses: list[Pause] = []
    """What it has heard of its queues, which a restored database may have forgotten."""
    is_blocked: bool = False
    """Whether the job in every slot has long been waiting for another job."""
    early_retries: int = 0
    """How many retries came back before their time, since the worker's start."""
    routes: dict[Name, TaskRoute] | None = None
    """The route of each task that does not have the default one."""
    limits: list[DeclaredLimit] = []
    asks_for_notices: Name | None = None
    """With no stream: the marker that a server is to send after it has repeated all notices."""
    inbox: Name | None = None
    """The routing key at which it gets its shards of broadcasts."""
    shards: list[Name] | None = None
    """The ids of the shards that it holds. Null if more may wait in its inbox."""
    gathering: list[Name] | None = None
    """The ids of the jobs that wait in it for a batch. Null if it has no batch function."""
    durable: list[Name] = []
    """Those of its tasks that are durable functions."""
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
    is_blocked: bool = False
    """Whether the job in every slot has long been waiting for another job."""
    early_retries: int = 0
    """How many retries came back to it before their time, and had to wait again."""
    is_cut_off: bool = False
    """Whether it is `lost` while the broker passes on no heartbeats, so that it may be well."""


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


class Backlog(msgspec.Struct):
    """The unfinished jobs of one fair key in one queue."""

    queue: str
    fair_key: str
    counts: dict[str, int]
    """How many are in each state."""
    oldest_at: datetime
    """When the oldest was submitted."""


class LimitStatus(msgspec.Struct, kw_only=True):
    """A limit with the values that are in force. With `per`, the counts cover all its values."""

    name: str
    concurrency: int | None = None
    rate: str | None = None
    per: str | None = None
    is_changed: bool = False
    """Whether an operator has set a value."""
    declared: DeclaredLimit | None = None
    """As a worker, the server's app or a waiting job has it. Null if none of them does."""
    holding: int = 0
    """How many jobs hold one of its permits."""
    holders: list[str] = []
    """The ids of up to 20 of them."""
    waiting: int = 0
    """How many jobs it stops."""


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


class TaskSummary(msgspec.Struct):
    """The counts are of the attempts that ended in the last hour."""

    name: str
    workers: int = 0
    succeeded: int = 0
    failed: int = 0
    retried: int = 0


class Percentiles(msgspec.Struct):
    """In seconds, each to within 9%."""

    p50: float
    p95: float
    p99: float


class TaskStats(msgspec.Struct, kw_only=True):
    """The figures are of the attempts that ended in the last `window` seconds."""

    name: str
    window: int
    succeeded: int
    failed: int
    retried: int
    wait_time: Percentiles | None
    run_time: Percentiles | None
    series: list[Point]
    """The window in up to 60 equal parts, oldest first. The last is still filling."""
    schedules: list[str] = []
    """Up to 50 schedules that name the task."""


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
    broker_problem: str | None = None
    """Why the broker takes no messages from this server, if it does not."""
    database_problem: str | None = None
    """Why the database cannot be read or written, if it cannot."""
