"""The forms in which a job is written to the store."""

from typing import Any, ClassVar, Self

import msgspec

from broker_sched.model.job import DEFAULT_QUEUE, Job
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
    """A whole job in the server's hands. All fields but the last two are columns of `jobs`."""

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
    has_permits: bool = False
    """Whether this attempt holds the permits of its limits."""
    is_new: bool = False
    """Whether it was found to have no row. Its write then fails if another server was faster."""

    @classmethod
    def of(cls, job: Job, job_id: str, submitted_at: float, **fields: Any) -> Self:
        """Builds the row of a valid job. `fields` add to what the job says, or override it."""
        run_at = epoch(job.run_at) if job.delay is None else submitted_at + max(job.delay, 0)
        from_job: dict[str, Any] = {
            "id": job_id,
            "task": job.task,
            "queue": job.queue or DEFAULT_QUEUE,
            "priority": int(job.priority or Priority.MEDIUM),
            "submitted_at": submitted_at,
            "key": job.key,
            "run_at": run_at,
            "expires_at": epoch(job.expires_at),
        }
        return cls(**from_job | fields)

    @property
    def rank(self) -> Rank:
        return Rank(self.generation, self.attempt, self.phase)


PENDING_COLUMNS = PendingJob.__struct_fields__[:-2]
