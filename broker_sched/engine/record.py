"""Writes what the tracker has read. Records apply in any order, any number of times."""

import copy
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from broker_sched.engine import admission, limits
from broker_sched.engine import redeliveries as repeats
from broker_sched.engine.release import PendingJob
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model import codec
from broker_sched.model.states import FINAL_STATES, State
from broker_sched.protocol.events import PHASE_DEAD_LETTER, PHASE_ENDED, Event
from broker_sched.protocol.message import Message
from broker_sched.store.schema import failed_attempts, jobs
from broker_sched.store.sql import Bulk, skip_existing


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
    """A worker's event."""

    worker: str
    event: Event
    is_redelivered: bool = False


class DeadLetter(msgspec.Struct, gc=False):
    event: Event
    properties: bytes
    body: bytes
    is_redelivered: bool = False


Record = Copy | Report | DeadLetter | PendingJob | Message

_UNHAPPY = (State.RETRYING, State.FAILED)


def _fill_in_if_bare(insert: Any) -> Any:
    """An event may have come first."""
    return insert.on_conflict_do_update(
        index_elements=[jobs.c.id],
        set_={name: insert.excluded[name] for name in ("priority", "submitted_at", "body")}
        | {"traceparent": sa.func.coalesce(jobs.c.traceparent, insert.excluded.traceparent)},
        where=jobs.c.body.is_(None),
    )


def _replace_if_newer(insert: Any) -> Any:
    rank = ("generation", "attempt", "phase")
    is_newer = sa.tuple_(*(insert.excluded[n] for n in rank)) > sa.tuple_(
        *(jobs.c[n] for n in rank)
    )
    # A second execution that fails and retries must not undo a success that others have read.
    has_succeeded = sa.and_(
        jobs.c.state == sa.literal_column("'succeeded'"),
        jobs.c.generation == insert.excluded.generation,
    )
    changing = [name for name in _STATE if name not in ("id", "task", "queue", "submitted_at")]
    return insert.on_conflict_do_update(
        index_elements=[jobs.c.id],
        set_={name: insert.excluded[name] for name in changing}
        | dict.fromkeys(("due_at", "blocked_on"), sa.null())
        | {"traceparent": sa.func.coalesce(insert.excluded.traceparent, jobs.c.traceparent)},
        where=sa.and_(is_newer, ~has_succeeded),
    )


_COPY = [
    *("id", "state", "task", "queue", "priority", "generation", "attempt", "phase"),
    *("submitted_at", "traceparent", "body"),
]
_STATE = [
    *("id", "state", "task", "queue", "generation", "attempt", "phase", "submitted_at"),
    *("picked_at", "started_at", "finished_at", "retry_at", "worker", "reason", "error_type"),
    *("traceparent", "progress", "error", "result"),
]

_copies = Bulk(jobs, _COPY, _fill_in_if_bare)
_states = Bulk(jobs, _STATE, _replace_if_newer)
_failures = Bulk(failed_attempts, on_conflict=skip_existing)
# Its own body too: two jobs may share an id, and a replay is for the one that failed.
_keep_letter = (
    jobs.update()
    .where(jobs.c.id == sa.bindparam("job"), jobs.c.state == str(State.FAILED))
    .values(properties=sa.bindparam("kept"), body=sa.bindparam("letter"))
)


def record(turn: UnitOfWork, records: Sequence[Record]) -> None:
    connection, now = turn.connection, turn.now
    copies: list[tuple[Any, ...]] = []
    states: list[tuple[Any, ...]] = []
    failures: list[tuple[Any, ...]] = []
    letters: list[dict[str, Any]] = []
    arrivals: list[PendingJob] = []
    events: list[Event] = []
    # Only what is redelivered may have been counted already, so the rest needs no look-up.
    attempts_again: list[Event] = []
    letters_again: list[Event] = []
    for r in records:
        if type(r) is Report:
            events.append(e := r.event)
            states.append(_state_row(e, e.phase, r.worker, now))
            if e.finished_at is not None:
                (attempts_again if r.is_redelivered else turn.attempts).append(e)
                if e.reason is not None and e.state in _UNHAPPY:
                    failures.append(_failure_row(e, r.worker))
        elif type(r) is Copy:
            place = r.id, "queued", r.task, r.queue, r.priority, 1, 1, 0
            copies.append((*place, r.submitted_at, r.traceparent, r.body))
        elif type(r) is DeadLetter:
            events.append(r.event)
            states.append(_state_row(r.event, PHASE_DEAD_LETTER, None, now))
            if r.event.error is not None:
                (letters_again if r.is_redelivered else turn.ended_here).append(r.event)
            letters.append({"job": r.event.id, "kept": r.properties, "letter": r.body})
        elif type(r) is PendingJob:
            arrivals.append(copy.copy(r))  # The transaction may be tried again.
        elif type(r) is Message:
            turn.messages.append(r)
    turn.attempts += repeats.unrecorded(connection, attempts_again, PHASE_ENDED)
    turn.ended_here += repeats.unrecorded(connection, letters_again, PHASE_DEAD_LETTER)
    _copies.run(connection, copies)
    _states.run(connection, states)
    _failures.run(connection, failures)
    if letters:
        connection.execute(_keep_letter, letters)
    if granted := [e for e in events if e.granted]:
        limits.observe(turn, granted)
    if arrivals:
        admission.admit(turn, arrivals)
    final = [e for e in events if e.state in FINAL_STATES]
    turn.ended += [e.id for e in final]
    turn.ended_jobs += [e.id for e in final if e.admitted]


def _state_row(e: Event, phase: int, worker: str | None, now: float) -> tuple[Any, ...]:
    error = e.error
    return (
        *(e.id, str(e.state), e.task, e.queue, e.generation, e.attempt, phase, e.picked_at or now),
        *(e.picked_at, e.started_at, e.finished_at, e.retry_at, worker if e.picked_at else None),
        *(e.reason, error and error.type, e.traceparent, e.progress and codec.encode(e.progress)),
        *(error and codec.encode(error), bytes(e.result) or None),
    )


def _failure_row(e: Event, worker: str) -> tuple[Any, ...]:
    return (
        *(e.id, e.generation, e.attempt, worker, e.picked_at, e.started_at, e.finished_at),
        *(e.reason, e.error and codec.encode(e.error)),
    )
