"""The one path from a row to a message, and the ending of jobs that never get there."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from broker_sched.amqp.forwarding import forwarded, unpack_properties
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model import codec
from broker_sched.model.job import DEFAULT_QUEUE, Job, identify
from broker_sched.model.outcome import Error, failure
from broker_sched.model.priority import Priority
from broker_sched.model.states import Reason, State
from broker_sched.model.times import epoch
from broker_sched.protocol.events import PHASE_ENDED, Event, phase_of_restart, reply_body
from broker_sched.protocol.headers import TRACEPARENT, JobHeaders, read_job_headers
from broker_sched.protocol.message import Message, persistent, reply
from broker_sched.store.schema import jobs
from broker_sched.store.sql import Bulk, Row, among, chunks, each


class PendingJob(msgspec.Struct, kw_only=True, gc=False):
    """A job that the store holds. The fields are columns of `jobs`, in their order."""

    id: str
    state: str = State.WAITING
    task: str | None
    queue: str
    priority: int
    generation: int = 1
    attempt: int = 1
    phase: int = 0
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
    traceparent: str | None = None
    needs: bytes | None = None
    properties: bytes | None = None
    body: bytes | None = None


def held(job: Job, job_id: str, now: float, **columns: Any) -> PendingJob:
    """For a valid job, whose delay counts from `now`."""
    run_at = epoch(job.run_at) if job.delay is None else now + max(job.delay, 0)
    own: dict[str, Any] = {
        "id": job_id,
        "task": job.task,
        "queue": job.queue or DEFAULT_QUEUE,
        "priority": int(job.priority or Priority.MEDIUM),
        "submitted_at": now,
        "key": job.key,
        "run_at": run_at,
        "expires_at": epoch(job.expires_at),
    }
    return PendingJob(**own | columns)


_FIXED = ("id", "submitted_at", "key", "run_id", "step", "item", "schedule", "tick")
_OF_AN_ATTEMPT = (
    *("picked_at", "started_at", "finished_at", "retry_at", "worker"),
    *("reason", "error_type", "progress", "error", "result"),
)


def _overwrite(insert: Any) -> Any:
    changes = {
        name: insert.excluded[name] for name in PendingJob.__struct_fields__ if name not in _FIXED
    }
    changes["run_at"] = sa.func.coalesce(insert.excluded.run_at, jobs.c.run_at)
    changes |= dict.fromkeys(_OF_AN_ATTEMPT, sa.null())
    return insert.on_conflict_do_update(index_elements=[jobs.c.id], set_=changes)


_write = Bulk(jobs, PendingJob.__struct_fields__, _overwrite)
_load = sa.select(*(jobs.c[name] for name in PendingJob.__struct_fields__)).where(among(jobs.c.id))
_TOLD = ("id", "task", "queue", "generation", "attempt", "traceparent", "properties")
_ending = jobs.update().where(among(jobs.c.id)).returning(*(jobs.c[name] for name in _TOLD))


def load(turn: UnitOfWork, ids: Sequence[str]) -> list[PendingJob]:
    """In the order of `ids`."""
    rows = each(turn.connection, _load, ids)
    found = {
        r.id: PendingJob(**dict(zip(PendingJob.__struct_fields__, r, strict=True))) for r in rows
    }
    return [found[job_id] for job_id in ids]


def within_memory(rows: Iterable[Row], most_bytes: int = 16 * 1024 * 1024) -> list[str]:
    """The first ids of (id, size) rows that may be loaded together."""
    ids = []
    for job_id, size in rows:
        ids.append(job_id)
        if (most_bytes := most_bytes - (size or 0)) < 0:
            break
    return ids


def write(turn: UnitOfWork, rows: Sequence[PendingJob]) -> None:
    for row in rows:
        row.state = str(row.state)
    _write.run(turn.connection, [msgspec.structs.astuple(row) for row in rows])


def advance(turn: UnitOfWork, rows: Sequence[PendingJob], *, granted: bool = False) -> None:
    """Takes each job as far as it can go now: to its time, to its limits, or to its queue."""
    expired = []
    for row in rows:
        row.phase = row.phase or phase_of_restart(1)
        row.due_at = row.blocked_on = None
        if row.expires_at is not None and row.expires_at <= turn.now and not granted:
            expired.append(row.id)
        elif row.run_at is not None and row.run_at > turn.now and not granted:
            row.state = State.SCHEDULED
            row.due_at = turn.due(min(row.run_at, row.expires_at or row.run_at))
        elif row.needs and not granted:
            row.state, row.due_at = State.WAITING, turn.due(row.expires_at)
            row.blocked_on = hashlib.sha256(row.needs).hexdigest()[:32]
            turn.changed_lines[row.blocked_on] = row.needs
        else:
            row.state = State.QUEUED
            turn.messages.append(_message(turn, row, granted))
    write(turn, rows)
    end(turn, expired, State.EXPIRED, Reason.EXPIRED, "it did not start before its expires_at")


def end(
    turn: UnitOfWork,
    ids: Collection[str],
    state: State,
    reason: Reason | None,
    cause: str = "",
    **more: Any,
) -> None:
    """Makes jobs final that no worker has, and answers their publishers."""
    if not ids:
        return
    error = failure(reason, cause).error if reason else None
    values = {
        "state": str(state),
        "phase": PHASE_ENDED,
        "finished_at": turn.now,
        "due_at": None,
        "blocked_on": None,
        "retry_at": None,
        "reason": reason and str(reason),
        "error_type": error and error.type,
        "error": error and codec.encode(error),
    }
    for chunk in chunks(ids):
        for row in each(turn.connection, _ending.values(values | more), chunk):
            answer(turn, row.properties, row.id, state, reason, error, None)
            if reason not in (None, Reason.ITEM_FAILED):  # A fan-out's items have been counted.
                event = Event(row.id, state, row.queue, row.task, row.generation, row.attempt)
                event.finished_at, event.reason, event.error = turn.now, reason, error
                event.traceparent = row.traceparent
                turn.ended_here.append(event)
    turn.ended += ids
    turn.ended_jobs += ids


def answer(
    turn: UnitOfWork,
    properties: bytes | None,
    job_id: str,
    state: State,
    reason: str | None,
    error: Error | None,
    result: bytes | None,
) -> None:
    if properties and (asked := unpack_properties(properties)).reply_to:
        event = Event(
            job_id, state, "", result=msgspec.Raw(result or b""), reason=reason, error=error
        )
        turn.messages.append(reply(asked.reply_to, asked.correlation_id, reply_body(event)))


def _message(turn: UnitOfWork, row: PendingJob, granted: bool) -> Message:
    """Straight to the router: the store has the job, and needs no copy."""
    marks = JobHeaders(
        *(row.generation, row.attempt, row.phase // phase_of_restart(1)),
        admitted=1,
        granted=int(granted),
        tick_ms=round((row.tick or 0) * 1000),
        ready_ms=int(turn.now * 1000),
        run=row.run_id or "",
    )
    key, body = row.queue.encode()[:255], row.body or b""
    message = persistent(turn.names.route, key, body, headers=marks.to_amqp())
    if row.properties is not None:
        kept = unpack_properties(row.properties)
        earlier = read_job_headers(kept.headers)
        marks = replace(marks, suspect=earlier.suspect, links=earlier.links)
        message.properties = forwarded(kept, marks.to_amqp())
    if row.traceparent is not None:
        message.properties["headers"].setdefault(TRACEPARENT, row.traceparent)
    if identify(body, message.properties.get("message_id"))[0] != row.id:
        message.properties["message_id"] = row.id
    message.properties["priority"] = row.priority
    return message
