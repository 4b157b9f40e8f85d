"""What workers report to the tracker, and what a publisher with `reply_to` gets back."""

from typing import Annotated

import msgspec
from msgspec import Meta

from broker_sched.model import codec
from broker_sched.model.job import Name
from broker_sched.model.job_log import Log
from broker_sched.model.journal import Checkpoint
from broker_sched.model.outcome import Error, Progress
from broker_sched.model.rank import PHASE_ENDED, phase_of_restart
from broker_sched.model.states import State
from broker_sched.protocol.headers import LARGEST_COUNT

CAN_WAIT = "steps"
"""The AMQP type of a message with only finished steps, which nobody needs in the store at once."""

Count = Annotated[int, Meta(ge=0, le=LARGEST_COUNT)]
Time = Annotated[float, Meta(ge=0, le=1e11, description="Seconds since 1970, UTC")]


class Event(msgspec.Struct, omit_defaults=True, gc=False):
    """Everything about one attempt so far, so that it can stand without earlier events."""

    id: Name
    state: State
    queue: str
    task: str | None = None
    generation: Count = 1
    attempt: Count = 1
    restarts: Count = 0
    updates: Count = 0
    picked_at: Time | None = None
    started_at: Time | None = None
    finished_at: Time | None = None
    retry_at: Time | None = None
    result: msgspec.Raw = msgspec.Raw()
    reason: str | None = None
    error: Error | None = None
    progress: Progress | None = None
    job: msgspec.Raw = msgspec.Raw()
    """The body of a job of which the tracker has no copy: it had no id, or a foreign queue."""
    priority: Annotated[int, Meta(ge=0, le=255)] | None = None
    admitted: bool = False
    """A server released the job, so something in the store may wait for its end."""
    granted: bool = False
    """The attempt holds permits."""
    waited: Annotated[float, Meta(ge=0, le=1e11)] | None = None
    """Seconds from when the attempt could run to its start, if the publisher gave its time."""
    traceparent: Annotated[str, Meta(pattern="^[0-9a-f-]{55}$")] | None = None
    """The attempt's own span."""
    log: Log | None = None
    """All that the task has logged since this start, if that has grown."""

    @property
    def phase(self) -> int:
        """How far along its attempt this event is. See `model.rank`."""
        if self.finished_at is not None:
            return PHASE_ENDED
        started = 1 + self.updates if self.state is State.RUNNING else 0
        return phase_of_restart(self.restarts) + started


class Events(msgspec.Struct):
    """The body of a message on the events exchange."""

    worker: str
    events: list[Event]
    v: int = 1
    checkpoints: list[Checkpoint] = []


def pack_events(worker: str, encoded: list[bytes]) -> bytes:
    """An `Events` body from events that were encoded singly, to know their sizes."""
    return b'{"v":1,"worker":%b,"events":[%b]}' % (codec.encode(worker), b",".join(encoded))


def pack_checkpoints(encoded: list[bytes]) -> bytes:
    return b'{"v":1,"worker":"","events":[],"checkpoints":[%b]}' % b",".join(encoded)


class Reply(msgspec.Struct):
    """A job's final state, sent to its `reply_to`."""

    id: str
    state: State
    result: msgspec.Raw
    error: Error | None
    reason: str | None


def reply_body(event: Event) -> bytes:
    error = event.error and Error(event.error.type, event.error.message)
    result = event.result or msgspec.Raw(b"null")
    return codec.encode(Reply(event.id, event.state, result, error, event.reason))
