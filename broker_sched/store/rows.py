"""The forms in which a job is written to the store."""

from typing import Any, ClassVar, Self

import msgspec

from broker_sched.model.job import DEFAULT_QUEUE, Job
from broker_sched.model.keys import Point, held_until
from broker_sched.model.labels import labels_of
from broker_sched.model.priority import Priority
from broker_sched.model.rank import PHASE_DEAD_LETTER, PHASE_UNRELEASED, Rank
from broker_sched.model.states import State
from broker_sched.model.times import epoch
from broker_sched.protocol.events import Event


class Copy(msgspec.Struct, gc=False):
    """A job as it was published."""

    id: str
    task: str | None
    queue: str
    priority: int | None
    submitted_at: float
    body: bytes
    traceparent: str | None = None
    labels: str | None = None


class Report(msgspec.Struct, gc=False):
    """An event, and the worker that sent it."""

    worker: str
    event: Event

    @property
    def phase(self) -> int:
        return self.event.phase

    @property
    def rank(self) -> Rank:
        return Rank(self.event.generation, self.event.attempt, self.event.phase)


class DeadLetter(msgspec.Struct, gc=False):
    """A message from the dead-letter queue, and the event that it stands for."""

    event: Event
    properties: bytes
    body: bytes

    worker: ClassVar[None] = None
    phase: ClassVar[int] = PHASE_DEAD_LETTER

    @property
    def rank(self) -> Rank:
        return Rank(self.event.generation, self.event.attempt, PHASE_DEAD_LETTER)


class PendingJob(msgspec.Struct, kw_only=True, gc=False):
    """A whole job in the server's hands. The fields before `has_permits` are columns of `jobs`."""

    id: str
    state: State | None = None
    """None for a job that was built rather than read from its row."""
    task: str | None
    queue: str
    priority: int
    generation: int = 1
    attempt: int = 1
    phase: int = PHASE_UNRELEASED
    submitted_at: float
    key: str | None = None
    run_id: str | None = None
    step: str | None = None
    item: int | None = None
    schedule: str | None = None
    tick: float | None = None
    run_at: float | None = None
    expires_at: float | None = None
    due_at: float | None = None
    blocked_on: str | None = None
    is_open: bool | None = True
    released_at: float | None = None
    traceparent: str | None = None
    needs: bytes | None = None
    properties: bytes | None = None
    body: bytes | None = None
    fair_key: str | None = None
    turn: int | None = None
    shard: str | None = None
    suspension: bytes | None = None
    """A durable function's `Suspension` while it waits, and empty once it has gone on."""
    has_permits: bool = False
    """Whether this attempt holds the permits of its limits."""
    has_turn: bool = False
    """Whether this attempt's turn has come."""
    is_new: bool = False
    """Whether it was found to have no row. Its write then fails if another server was faster."""
    is_unchanged: bool = False
    """Whether its row has all of it, so that a release needs to write only a few columns."""
    labels: str | None = None
    """None also for a job that was read from its row, whose labels are stored already."""
    held_until: Point = Point.REMOVAL
    """How long it is to hold its key. Only admission reads this and `debounce_max`."""
    debounce_max: float | None = None

    @classmethod
    def of(cls, job: Job, job_id: str, submitted_at: float, **fields: Any) -> Self:
        """Builds the row of a valid job. `fields` add to what the job says, or override it."""
        delay = job.debounce or job.delay
        run_at = epoch(job.run_at) if delay is None else submitted_at + max(delay, 0)
        from_job: dict[str, Any] = {
            "id": job_id,
            "task": job.task,
            "queue": job.queue or DEFAULT_QUEUE,
            "priority": int(job.priority or Priority.MEDIUM),
            "submitted_at": submitted_at,
            "key": job.key,
            "run_at": run_at,
            "expires_at": epoch(job.expires_at),
            "labels": labels_of(job.meta),
            "held_until": held_until(job),
            "debounce_max": job.debounce_max,
            "fair_key": job.fair_key,
        }
        return cls(**from_job | fields)

    @property
    def rank(self) -> Rank:
        return Rank(self.generation, self.attempt, self.phase)


PENDING_COLUMNS = PendingJob.__struct_fields__[: PendingJob.__struct_fields__.index("has_permits")]
