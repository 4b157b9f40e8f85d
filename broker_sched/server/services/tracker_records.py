"""What a message in the tracker's queues says about its jobs."""

import contextlib
import logging
import time
from typing import Any

import msgspec

from broker_sched.amqp.forwarding import forwarded, pack_properties
from broker_sched.amqp.topology import Names
from broker_sched.engine.record import Copy, DeadLetter, Record, Report
from broker_sched.engine.release import PendingJob, held
from broker_sched.model import codec, limits
from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import identify, new_id, read_job
from broker_sched.model.outcome import Error, clip, failure
from broker_sched.model.priority import from_property
from broker_sched.model.states import Reason, State
from broker_sched.protocol.events import Event, Events, phase_of_restart, reply_body
from broker_sched.protocol.headers import LIMITS, read_job_headers, submitted_at, traceparent_in
from broker_sched.protocol.message import is_anchor, reply
from broker_sched.server.batch_consumer import Arrival
from broker_sched.settings import LARGEST_SIZE

log = logging.getLogger("broker_sched.server")

_read_events = msgspec.json.Decoder(Events).decode


def from_copy_or_events(arrival: Arrival, names: Names) -> list[Record]:
    """Raises `ValueError` or `RecursionError` for events that no worker wrote."""
    if arrival.exchange == names.events:
        return _events(arrival)
    job_id, task, waits = identify(arrival.body, arrival.properties.message_id)
    if arrival.exchange == names.admit:
        return [_admission(arrival, job_id or new_id())]
    if job_id is None:
        return []  # The worker gives it an id, and reports it or passes it on.
    if waits:
        with contextlib.suppress(InvalidJob):  # The worker dead-letters it, with the cause.
            return [_admission(arrival, job_id)]
    return [_copy(arrival, job_id, task)]


def time_of(record: Record) -> float | None:
    if type(record) is Report:
        return record.event.finished_at
    return record.submitted_at if type(record) is Copy else None


def _admission(arrival: Arrival, job_id: str) -> PendingJob:
    properties, job = arrival.properties, read_job(arrival.body, LARGEST_SIZE)
    marks, headers = read_job_headers(properties.headers), properties.headers or {}
    needs = headers.get(LIMITS)
    row = held(
        *(job, job_id, submitted_at(headers, properties.timestamp, time.time())),
        queue=_text(arrival.routing_key),
        priority=int(job.priority or from_property(properties.priority)),
        generation=marks.generation,
        attempt=marks.attempt,
        phase=phase_of_restart(marks.restarts + 1),
        run_id=marks.run or None,
        tick=marks.tick_ms / 1000 or None,
        needs=codec.encode(found) if needs and (found := limits.read_permits(needs)) else None,
        properties=pack_properties(forwarded(properties, marks.to_amqp())),
        body=arrival.body,
        traceparent=traceparent_in(headers),
    )
    if marks.admitted:  # It is back for its limits, and its time has come before.
        row.run_at = row.key = None
    elif job.delay is not None and row.run_at is not None:
        row.run_at += 0.001  # The time of the submit is rounded down.
    return row


def _copy(arrival: Arrival, job_id: str, task: str | None) -> Copy:
    properties = arrival.properties
    submitted = submitted_at(properties.headers, properties.timestamp, time.time())
    queue = _text(arrival.routing_key)
    trace = traceparent_in(properties.headers)
    return Copy(job_id, task, queue, properties.priority, submitted, arrival.body, trace)


def _events(arrival: Arrival) -> list[Record]:
    batch = _read_events(arrival.body)
    records: list[Record] = []
    for e in batch.events:
        if len(e.result) > 4:  # Raw JSON is not checked, and readers must be able to decode it.
            codec.decode(e.result)
        if e.job:
            when = e.picked_at or time.time()
            records.append(Copy(e.id, e.task, e.queue, e.priority, when, bytes(e.job)))
        records.append(Report(batch.worker, e, arrival.is_redelivered))
    return records


def from_dead_letter(arrival: Arrival, names: Names) -> list[Record]:
    if is_anchor((properties := arrival.properties).type, arrival.body):
        return []
    job_id, task, waits = identify(arrival.body, properties.message_id)
    copy = _copy(arrival, job_id or new_id(), task)
    marks = read_job_headers(properties.headers)
    reason, error = _cause(arrival, copy.queue, names)
    if waits and not marks.admitted and error is not None:
        # No worker could pass it on, and by its time there may be a queue.
        with contextlib.suppress(InvalidJob):
            return [_admission(arrival, copy.id)]
    if error is not None:
        log.warning("job %r was dead-lettered: %s", copy.id, error.message)
    event = Event(
        *(copy.id, State.EXPIRED if reason == Reason.EXPIRED else State.FAILED, copy.queue, task),
        *(marks.generation, marks.attempt),
        finished_at=time.time(),
        reason=reason,
        error=error,
        admitted=bool(marks.admitted),
        granted=bool(marks.granted),
        traceparent=copy.traceparent,
    )
    kept = pack_properties(forwarded(properties, {}))
    records: list[Record] = [copy, DeadLetter(event, kept, arrival.body, arrival.is_redelivered)]
    if properties.reply_to and error is not None:  # No worker saw it, so none has answered.
        answer = reply(properties.reply_to, properties.correlation_id, reply_body(event))
        records.append(answer)
    return records


def _cause(arrival: Arrival, queue: str, names: Names) -> tuple[str, Error | None]:
    """A worker's own letter needs no error: its event has one."""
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
    match headers.get("x-death"):
        case [{"reason": str(reason)}, *_]:
            return reason
    return "rejected"


def _text(key: str | bytes) -> str:
    return key if isinstance(key, str) else key.decode(errors="backslashreplace")
