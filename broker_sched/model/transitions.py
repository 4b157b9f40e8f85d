"""Every change of a job's state, and what follows from it.

This table is the only place that says which state may follow which. `engine.transitions.apply`
carries a transition out, and the store's guards are built from it.
"""

from dataclasses import dataclass
from enum import Flag, auto

from broker_sched.model.rank import PHASE_DEAD_LETTER, PHASE_ENDED, Rank
from broker_sched.model.states import State


class Effect(Flag):
    """What a transition does beside changing the state."""

    NONE = 0
    ADVANCE = auto()
    """The job goes on at once, by the transition that `engine.release.next_transition` picks."""
    SEND = auto()
    """The job's message goes into the outbox."""
    SET_TIMER = auto()
    """The clock wakes the job at its time, or when it expires."""
    JOIN_WAIT_QUEUE = auto()
    """The job joins those that wait for the same permits."""
    DRAW_TURN = auto()
    """The job gets its place in the order in which the fair keys of its queue take turns."""
    END_TURN = auto()
    """The job has left its queue and its slot, so another may get its turn."""
    UPDATE_PERMITS = auto()
    """A start begins the period of the attempt's rate permits. An end frees its other permits."""
    REPLY = auto()
    """The server answers the job's `reply_to`. Where a worker ends a job, the worker does."""
    OBSERVE = auto()
    """Plugins, metrics and statistics learn of an end that no worker has reported."""
    WAKE_WAITERS = auto()
    """Requests that wait for the job's result look again."""
    END_WAITS = auto()
    """A durable function's waits are looked at, since one may be over."""
    CLOSE = auto()
    """The job's run or schedule goes on, and duplicates of its key are answered. Only once."""


@dataclass(frozen=True)
class Transition:
    name: str
    sources: tuple[State | None, ...]
    """The states that it leaves. None stands for a job that has no row yet."""
    target: State
    effects: Effect = Effect.NONE
    phase: int | None = None
    """For an end that the server decides, the row's new phase. With None the row keeps its rank,
    so that any later report from a worker overrules the server."""


_NEW = None
_SCHEDULED, _WAITING = State.SCHEDULED, State.WAITING
_QUEUED, _RUNNING, _RETRYING = State.QUEUED, State.RUNNING, State.RETRYING
_SUCCEEDED, _FAILED, _CANCELLED = State.SUCCEEDED, State.FAILED, State.CANCELLED
_SKIPPED, _EXPIRED = State.SKIPPED, State.EXPIRED

IN_THE_STORE = (_SCHEDULED, _WAITING)
"""The job is only a row, so the server can change it exactly."""
IN_THE_BROKER = (_QUEUED, _RETRYING)
"""The job is a message, which a worker may take at any moment."""

_ATTEMPT_ENDED = Effect.UPDATE_PERMITS | Effect.END_TURN
_ENDED_BY_WORKER = _ATTEMPT_ENDED | Effect.WAKE_WAITERS | Effect.CLOSE
_ENDED_BY_SERVER = Effect.REPLY | Effect.OBSERVE | Effect.WAKE_WAITERS | Effect.CLOSE
# A fan-out that ends with its items is not observed, since each item has been.
_ENDED_WITH_ITEMS = _ENDED_BY_SERVER & ~Effect.OBSERVE


# How a job comes to wait.

ADMIT = Transition("admit", (_NEW, *IN_THE_BROKER), _WAITING, Effect.ADVANCE)
"""The server takes in a job with a key, a time or limits, or one that a tick or fan-out made."""
HOLD = Transition("hold", (_NEW,), _WAITING)
"""A step waits for its parents, an item for `max_parallel`, or a tick for the one before it."""
WAKE = Transition("wake", IN_THE_STORE, _WAITING, Effect.ADVANCE)
"""What the job waited for has happened, or an operator has given it another time."""
REPLAY = Transition("replay", (_FAILED, _CANCELLED), _WAITING, Effect.ADVANCE)
RESEND = Transition("resend", IN_THE_BROKER, _WAITING, Effect.ADVANCE)
RESUME = Transition("resume", (_FAILED, _CANCELLED, _SKIPPED, _EXPIRED), _WAITING)
"""A run is resumed, so its step waits for its parents again."""

# Where a waiting job goes when it advances.

SCHEDULE = Transition("schedule", (_WAITING,), _SCHEDULED, Effect.SET_TIMER)
AWAIT_PERMITS = Transition(
    "await permits", (_WAITING,), _WAITING, Effect.SET_TIMER | Effect.JOIN_WAIT_QUEUE
)
AWAIT_TURN = Transition("await turn", (_WAITING,), _WAITING, Effect.SET_TIMER | Effect.DRAW_TURN)
SUSPEND = Transition("suspend", (_WAITING,), _WAITING, Effect.END_WAITS)
"""A durable function waits for a time, a signal or a child."""
AMEND = Transition("amend", (_WAITING,), _WAITING, Effect.SET_TIMER)
"""A debounced job gets later arguments, and keeps its turn."""
RELEASE = Transition("release", (_WAITING,), _QUEUED, Effect.SEND)
EXPIRE = Transition(
    "expire", (_WAITING,), _EXPIRED, _ENDED_BY_SERVER | Effect.UPDATE_PERMITS, PHASE_ENDED
)

# Other ends that the server decides.

SKIP = Transition("skip", (_WAITING,), _SKIPPED, _ENDED_BY_SERVER, PHASE_ENDED)
CANCEL = Transition(
    "cancel", IN_THE_STORE, _CANCELLED, _ENDED_BY_SERVER | Effect.UPDATE_PERMITS, PHASE_ENDED
)
"""A job that waits for its turn may hold permits."""
CANCEL_PROVISIONALLY = Transition(
    "cancel provisionally", IN_THE_BROKER, _CANCELLED, Effect.WAKE_WAITERS
)
"""A worker may have started the job already, so nothing follows until one reports on it."""
CANCEL_IN_BACKOFF = Transition(
    "cancel in backoff", (_RETRYING,), _CANCELLED, _ENDED_BY_SERVER, PHASE_DEAD_LETTER
)
"""The retry is so far off that every worker will have heard of the cancel by then."""
FAIL_STEP = Transition("fail step", (_WAITING, _RUNNING), _FAILED, _ENDED_BY_SERVER, PHASE_ENDED)
"""A step's arguments cannot be built, its gathered results are too large, or its run is stuck."""

# The rescuer has proof that the job's message is gone. Should a worker end the job all the same,
# its report has the higher rank.

_ENDED_BY_RESCUER = _ENDED_BY_SERVER | _ATTEMPT_ENDED

LOSE = Transition("lose", IN_THE_BROKER, _FAILED, _ENDED_BY_RESCUER, PHASE_DEAD_LETTER)
CONFIRM_CANCEL = Transition(
    "confirm cancel", (_CANCELLED,), _CANCELLED, _ENDED_BY_RESCUER, PHASE_DEAD_LETTER
)
"""No worker will ever report on this provisional cancel."""

# A step with `for_each`. It shows as running while its items run, but no worker has it.

FAN_OUT = Transition("fan out", (_WAITING,), _RUNNING)
GATHER = Transition("gather", (_RUNNING,), _SUCCEEDED, _ENDED_WITH_ITEMS, PHASE_ENDED)
FAIL_FAN_OUT = Transition("fail fan-out", (_RUNNING,), _FAILED, _ENDED_WITH_ITEMS, PHASE_ENDED)
CANCEL_FAN_OUT = Transition(
    "cancel fan-out", (_RUNNING,), _CANCELLED, _ENDED_BY_SERVER, PHASE_ENDED
)

# Heartbeats. Only the record changes: the broker itself redelivers a lost worker's jobs.

LOSE_WORKER = Transition("lose worker", (_RUNNING,), _QUEUED)
FIND_WORKER = Transition("find worker", (_QUEUED,), _RUNNING)

# What the broker and the workers report. Reports overtake each other, so one of these may find the
# row in any state. `sources` are the states of the job itself, and `may_replace` is the guard.

PUBLISH = Transition("publish", (_NEW,), _QUEUED)
START = Transition("start", (*IN_THE_BROKER, _CANCELLED), _RUNNING, Effect.UPDATE_PERMITS)
"""From `cancelled` where a provisional cancel came too late."""
HAND_BACK = Transition("hand back", (*IN_THE_BROKER, _RUNNING), _QUEUED)
RETRY = Transition("retry", (*IN_THE_BROKER, _RUNNING), _RETRYING, _ATTEMPT_ENDED)
SUCCEED = Transition("succeed", (_RUNNING,), _SUCCEEDED, _ENDED_BY_WORKER)
DEAD_LETTER = Transition("dead-letter", (*IN_THE_BROKER, _RUNNING), _FAILED, _ENDED_BY_WORKER)
STOP = Transition("stop", (*IN_THE_BROKER, _RUNNING, _CANCELLED), _CANCELLED, _ENDED_BY_WORKER)
"""A worker drops or interrupts a cancelled job."""
EXPIRE_IN_QUEUE = Transition("expire in queue", IN_THE_BROKER, _EXPIRED, _ENDED_BY_WORKER)
SKIP_ITSELF = Transition("skip itself", (_RUNNING,), _SKIPPED, _ENDED_BY_WORKER)

REPORTED = {
    transition.target: transition
    for transition in (
        START,
        HAND_BACK,
        RETRY,
        SUCCEED,
        DEAD_LETTER,
        STOP,
        EXPIRE_IN_QUEUE,
        SKIP_ITSELF,
    )
}
"""The transition that an event stands for, by the event's state."""

TRANSITIONS = [value for value in list(globals().values()) if isinstance(value, Transition)]

PERMANENT = frozenset(State) - {state for each in TRANSITIONS for state in each.sources}
"""The states that no transition leaves."""


def may_replace(stored_state: State, stored: Rank, reported: Rank) -> bool:
    """Whether a report replaces a job's row.

    A job can run twice after a crash. The second execution must not undo a permanent state, which
    others may have read, however many attempts it makes.
    """
    if stored_state in PERMANENT and reported.generation == stored.generation:
        return False
    return reported > stored
