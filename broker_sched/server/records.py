"""What a message in the tracker's queues says about its jobs."""

import time
from typing import Any

import msgspec

from broker_sched.amqp.forwarding import forwarded
from broker_sched.amqp.topology import Names
from broker_sched.model import codec
from broker_sched.model.events import Event, Events, reply_body
from broker_sched.model.job import identify, new_id
from broker_sched.model.marks import read_marks, submitted_at
from broker_sched.model.message import reply
from broker_sched.model.outcome import Error, clip, failure
from broker_sched.model.states import Reason, State
from broker_sched.server.feed import Arrival
from broker_sched.server.relay import pack_properties, to_outgoing
from broker_sched.store.recording import Copy, DeadLetter, Record, Report

_read_events = msgspec.json.Decoder(Events).decode


def from_copy_or_events(arrival: Arrival, names: Names) -> list[Record]:
    """Raises `ValueError` or `RecursionError` for events that no worker wrote."""
    if arrival.exchange == names.events:
        return _events(arrival.body)
    job_id, task = identify(arrival.body, arrival.properties.message_id)
    return [] if job_id is None else [_copy(arrival, job_id, task)]


def _copy(arrival: Arrival, job_id: str, task: str | None) -> Copy:
    properties = arrival.properties
    submitted = submitted_at(properties.headers, properties.timestamp, time.time())
    queue = _text(arrival.routing_key)
    return Copy(job_id, task, queue, properties.priority, submitted, arrival.body)


def _events(body: bytes) -> list[Record]:
    batch = _read_events(body)
    records: list[Record] = []
    for e in batch.events:
        if len(e.result) > 4:  # Raw JSON is not checked, and readers must be able to decode it.
            codec.decode(e.result)
        if e.job:
            when = e.picked_at or time.time()
            records.append(Copy(e.id, e.task, e.queue, e.priority, when, bytes(e.job)))
        records.append(Report(batch.worker, e))
    return records


def from_dead_letter(arrival: Arrival, names: Names) -> list[Record]:
    properties = arrival.properties
    job_id, task = identify(arrival.body, properties.message_id)
    copy = _copy(arrival, job_id or new_id(), task)
    marks = read_marks(properties.headers)
    reason, error = _cause(arrival, copy.queue, names)
    event = Event(
        *(copy.id, State.EXPIRED if reason == Reason.EXPIRED else State.FAILED, copy.queue, task),
        *(marks.generation, marks.attempt),
        finished_at=time.time(),
        reason=reason,
        error=error,
    )
    records: list[Record] = [copy, DeadLetter(event, pack_properties(forwarded(properties, {})))]
    if properties.reply_to and error is not None:  # No worker saw it, so none has answered.
        answer = reply(properties.reply_to, properties.correlation_id, reply_body(event))
        records.append(to_outgoing(answer))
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
