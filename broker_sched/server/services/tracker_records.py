"""Turns a message from the tracker's queues into records for the engine."""

import contextlib
import logging
import time
from typing import Any

import msgspec

from broker_sched.amqp.forwarding import fits_in_frame, forwarded, pack_properties
from broker_sched.amqp.topology import Names
from broker_sched.engine.record import Record
from broker_sched.model import codec
from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import identify, new_id, read_job
from broker_sched.model.journal import read_suspension
from broker_sched.model.labels import labels_in
from broker_sched.model.limits import read_permits
from broker_sched.model.outcome import Error, clip, failure
from broker_sched.model.priority import from_property
from broker_sched.model.rank import phase_of_restart
from broker_sched.model.states import Reason, State
from broker_sched.model.transitions import REPORTED
from broker_sched.protocol.events import Event, Events, reply_body
from broker_sched.protocol.headers import (
    LIMITS,
    SUSPENSION,
    WAIT_UNTIL,
    read_job_headers,
    submitted_at,
    traceparent_in,
)
from broker_sched.protocol.message import Message, is_anchor, reply, routing_key_text
from broker_sched.server.batch_consumer import Arrival
from broker_sched.settings import LARGEST_SIZE
from broker_sched.store.database import BadData
from broker_sched.store.rows import Copy, DeadLetter, PendingJob, Report

log = logging.getLogger("broker_sched.server")

SOURCE_QUEUE = "sched-source-queue"
"""The header that says, of a message that is set aside in the store, which queue it was in."""

_read_events = msgspec.json.Decoder(Events).decode


def from_copy_or_events(arrival: Arrival, names: Names) -> list[Record]:
    """Raises `ValueError` or `RecursionError` for events that no worker wrote."""
    if arrival.exchange == names.events:
        return _reports(arrival)
    job_id, task, needs_admission = identify(arrival.body, arrival.properties.message_id)
    if arrival.exchange == names.admit:
        try:
            return [_job_to_admit(arrival, job_id or new_id())]
        except InvalidJob as invalid:
            if invalid.reason is not Reason.INVALID_JOB:  # A newer server may take it.
                raise
            error = failure(invalid.reason, str(invalid)).error
            return _dead(arrival, _copy(arrival, job_id or new_id(), task), invalid.reason, error)
    if job_id is None:
        return []  # The worker gives it an id, and reports it or passes it to the server.
    if needs_admission:
        with contextlib.suppress(InvalidJob):  # The worker dead-letters it, with the cause.
            return [_job_to_admit(arrival, job_id)]
    return [_copy(arrival, job_id, task)]


def from_dead_letter(arrival: Arrival, names: Names) -> list[Record]:
    properties = arrival.properties
    if is_anchor(properties.type, arrival.body):
        return []
    job_id, task, needs_admission = identify(arrival.body, properties.message_id)
    copy = _copy(arrival, job_id or new_id(), task)
    job_headers = read_job_headers(properties.headers)
    reason, error = _cause_of_death(arrival, copy.queue, names)
    if reason == Reason.UNROUTABLE and job_headers.shard and job_headers.admitted:
        return []  # Its worker may only be reconnecting. The rescuer sends it again, or ends it.
    is_unseen = error is not None  # The broker dead-lettered it, and no worker has seen it.
    if is_unseen and needs_admission and not job_headers.admitted:
        with contextlib.suppress(InvalidJob):  # By the time that it may run, so may its queue.
            return [_job_to_admit(arrival, copy.id)]
    return _dead(arrival, copy, reason, error)


def _dead(arrival: Arrival, copy: Copy, reason: str, error: Error | None) -> list[Record]:
    """A dead letter. It has an error unless a worker has made it, whose event has that."""
    properties = arrival.properties
    job_headers = read_job_headers(properties.headers)
    if error is not None:
        log.warning("job %r was dead-lettered: %s", copy.id, error.message)
    event = Event(
        id=copy.id,
        state=State.EXPIRED if reason == Reason.EXPIRED else State.FAILED,
        queue=copy.queue,
        task=copy.task,
        generation=job_headers.generation,
        attempt=job_headers.attempt,
        finished_at=time.time(),
        reason=reason,
        error=error,
        admitted=bool(job_headers.admitted),
        granted=bool(job_headers.granted),
        traceparent=copy.traceparent,
    )
    kept = pack_properties(forwarded(properties, {}))
    records: list[Record] = [copy, DeadLetter(event, kept, arrival.body)]
    if properties.reply_to and error is not None:
        records.append(reply(properties.reply_to, properties.correlation_id, reply_body(event)))
    return records


def as_message(arrival: Arrival, queue: str) -> Message:
    """An arrival as it is set aside. Headers that cannot be stored are dropped."""
    properties = dict(vars(arrival.properties))
    headers = properties["headers"] or {}
    properties["headers"] = (headers if fits_in_frame(headers) else {}) | {SOURCE_QUEUE: queue}
    return Message(arrival.exchange, arrival.routing_key, arrival.body, properties)


def describe(error: Exception) -> str:
    """Why a message could not be read or recorded."""
    if isinstance(error, BadData):
        return f"the database refused it: {error}"
    return f"{type(error).__name__}: {str(error)[:200]}"


def time_of(record: Record) -> float | None:
    """When the thing that a record reports happened, if the record says."""
    if type(record) is Report:
        return record.event.finished_at
    return record.submitted_at if type(record) is Copy else None


def _copy(arrival: Arrival, job_id: str, task: str | None) -> Copy:
    properties = arrival.properties
    return Copy(
        id=job_id,
        task=task,
        queue=routing_key_text(arrival.routing_key),
        priority=properties.priority,
        submitted_at=submitted_at(properties.headers, properties.timestamp, time.time()),
        body=arrival.body,
        traceparent=traceparent_in(properties.headers),
        labels=labels_in(arrival.body),
    )


def _job_to_admit(arrival: Arrival, job_id: str) -> PendingJob:
    job, properties = read_job(arrival.body, LARGEST_SIZE), arrival.properties
    headers = properties.headers or {}
    job_headers = read_job_headers(headers)
    permits = read_permits(headers[LIMITS]) if headers.get(LIMITS) else []
    pending = PendingJob.of(
        job,
        job_id,
        submitted_at(headers, properties.timestamp, time.time()),
        queue=routing_key_text(arrival.routing_key),
        priority=int(job.priority or from_property(properties.priority)),
        generation=job_headers.generation,
        attempt=job_headers.attempt,
        phase=phase_of_restart(job_headers.restarts + 1),
        run_id=job_headers.run or None,
        tick=job_headers.tick_ms / 1000 or None,
        needs=codec.encode(permits) if permits else None,
        properties=pack_properties(forwarded(properties, job_headers.to_amqp())),
        body=arrival.body,
        traceparent=traceparent_in(headers),
        fair_key=job.fair_key or job_headers.fair_key or None,
        shard=job_headers.shard or None,
    )
    if job_headers.admitted:  # It is back for permits or a turn: its key and time are dealt with.
        pending.run_at = pending.key = None
    elif job.delay is not None and pending.run_at is not None:
        pending.run_at += 0.001  # The time of the submit is rounded down.
    if suspension := headers.get(SUSPENSION):
        pending.suspension = codec.encode(read_suspension(suspension))
    elif job_headers.has_started:
        pending.suspension = b""
    if pending.suspension is not None:  # The function has started.
        pending.expires_at = None
    if isinstance(until_ms := headers.get(WAIT_UNTIL), int) and 0 < until_ms < 1e14:
        pending.run_at = until_ms / 1000
    return pending


def _reports(arrival: Arrival) -> list[Record]:
    batch = _read_events(arrival.body)
    records: list[Record] = []
    for event in batch.events:
        if event.state not in REPORTED:
            raise ValueError(f"no worker reports the state {event.state}")
        if len(event.result) > len(b"null"):
            codec.decode(event.result)  # Raw JSON is unchecked, and readers must be able to decode.
        if event.job:  # The job had no id, or came from a foreign queue.
            records.append(
                Copy(
                    id=event.id,
                    task=event.task,
                    queue=event.queue,
                    priority=event.priority,
                    submitted_at=event.picked_at or time.time(),
                    body=bytes(event.job),
                    labels=labels_in(bytes(event.job)),
                )
            )
        records.append(Report(batch.worker, event))
    for checkpoint in batch.checkpoints:
        codec.decode(checkpoint.entry.value or b"null")
    return [*records, *batch.checkpoints] if batch.checkpoints else records


def _cause_of_death(arrival: Arrival, queue: str, names: Names) -> tuple[str, Error | None]:
    """A dead letter's reason and error. A worker's own letter gets no error: its event has one."""
    headers: dict[Any, Any] = arrival.properties.headers or {}
    if arrival.exchange != names.dead:  # An alternate exchange leaves the first one's name.
        reason = Reason.UNROUTABLE
        cause = (
            f"there is no queue {queue!r}: start a worker for it or run "
            "`broker-sched setup --queue`, then replay the job"
        )
    elif isinstance(given := headers.get("reason"), str) and "x-death" not in headers:
        return clip(given, 100), None
    elif _last_death(headers) == "expired":
        reason, cause = Reason.EXPIRED, "its time to live ran out in the queue"
    else:
        reason = Reason.REJECTED
        cause = f"the broker dropped it from its queue ({clip(_last_death(headers), 100)})"
    return str(reason), failure(reason, cause).error


def _last_death(headers: dict[Any, Any]) -> str:
    """The broker's own word for why it dead-lettered a message."""
    match headers.get("x-death"):
        case [{"reason": str(reason)}, *_]:
            return reason
    return "rejected"
