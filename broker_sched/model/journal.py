"""A durable function's journal: what it has done, and what it waits for.

The function runs in stretches, each from the top up to a wait. A stretch first claims the journal,
and only the stretch that holds it can add entries.
"""

from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta

from broker_sched.model.errors import BrokerSchedError
from broker_sched.model.job import Name
from broker_sched.model.outcome import Error
from broker_sched.model.retry import GiveUp
from broker_sched.model.states import State

MOST_ENTRIES = 25_000
MOST_BYTES = 32 * 1024 * 1024
MOST_AWAITED = 100
MOST_PENDING_SIGNALS = 10_000

Position = Annotated[int, Meta(ge=0, le=2**53)]
Token = Annotated[str, Meta(pattern="^[0-9a-f]{16}$")]
_NOTHING = msgspec.Raw()
_Count = Annotated[int, Meta(ge=0, le=2**30)]
_Time = Annotated[float, Meta(ge=0, le=1e12)]


class EntryKind(StrEnum):
    """The values are stored, so none may change."""

    STEP = "step"
    SLEEP = "sleep"
    SIGNAL = "signal"
    JOB = "job"
    RUN = "run"
    CANCEL = "cancel"
    """The function got its cancel here."""
    START_OVER = "start over"
    """Its value has the new arguments. All entries before it are forgotten."""


CHILDREN = (EntryKind.JOB, EntryKind.RUN)
NOT_STARTED = "NotStarted"
"""The type of error of a child that the server has refused, as when its id is another job's."""
INTERRUPTED = "Interrupted"
"""The type of error of a step whose asyncio task the function itself has cancelled."""


class Entry(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """A worker appends entries, and the server ends the open ones. The fields are columns too."""

    position: Position
    kind: EntryKind
    name: Name
    occurrence: _Count = 0
    """How often the function had used this name before."""
    item: _Count = 0
    """Its index in a `gather`."""
    state: State
    attempt: _Count = 1
    begun_after: Position
    """The length of the journal when the function came here."""
    is_void: bool = False
    """Whether a replay has struck it out, so that it is to be done again."""
    started_at: _Time
    finished_at: _Time | None = None
    """None while it is open."""
    due_at: _Time | None = None
    """When a sleep, a backoff or the wait for a signal ends."""
    child_id: Name | None = None
    traceparent: Annotated[str, Meta(max_length=55)] | None = None
    error: Error | None = None
    value: msgspec.Raw = _NOTHING
    request: msgspec.Raw = _NOTHING
    """A child's job or workflow, until the server has started it."""

    def __post_init__(self) -> None:
        self.value = self.value or _NOTHING  # Any other empty one would be written, as no JSON.


class Checkpoint(msgspec.Struct, gc=False):
    """An entry on its way to the store."""

    id: Name
    stretch: Token
    entry: Entry


class Suspension(msgspec.Struct):
    """How a stretch ends at a wait. The function goes on once any of its waits is over."""

    stretch: Token
    length: Position
    """The journal is whole once it has every position below this."""
    awaited: Annotated[list[Position], Meta(min_length=1, max_length=MOST_AWAITED)]
    """An open entry of each wait."""
    waiting_for: Annotated[str, Meta(max_length=300)]
    saw_cancel: bool = False


class Claim(msgspec.Struct, forbid_unknown_fields=True):
    """A stretch asks for the journal. The counters are those of its message."""

    id: Name
    stretch: Token
    generation: _Count
    attempt: _Count
    restarts: _Count


class Answer(StrEnum):
    GRANTED = "granted"
    STALE = "stale"
    """The message is a duplicate, and another carries the job on."""
    UNSURE = "unsure"
    """An earlier stretch was cut short, and some of its entries may not be recorded yet."""
    CANCELLED = "cancelled"
    """The job was cancelled before its first start."""


class Grant(msgspec.Struct, omit_defaults=True):
    answer: Answer
    first: int = 0
    """The position at which the function last started over."""
    length: int = 0
    entries: list[Entry] = []
    """The first of them. `journals.read` has the rest."""
    is_cancelled: bool = False


class StepFailed(BrokerSchedError, GiveUp):
    """A step or a child has failed for good. `type` and `message` are those of its error."""

    def __init__(self, step: str, type: str, message: str) -> None:
        super().__init__(step, type, message)
        self.step = step
        self.type = type
        self.message = message

    def __str__(self) -> str:
        return f"step {self.step!r}: {self.type}: {self.message}"


class SignalTimeout(BrokerSchedError, GiveUp):
    """No signal came in time."""


class Cancelled(BaseException):
    """Raised once in a durable function whose job is cancelled. Later steps still run."""


read_suspension = msgspec.json.Decoder(Suspension).decode
