"""What a client sends and reads, free of I/O, so that both clients share it."""

import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import msgspec
from msgspec.structs import replace

from broker_sched.amqp.topology import Names
from broker_sched.model import codec, limits
from broker_sched.model.errors import (
    InvalidJob,
    JobCancelled,
    JobExpired,
    JobFailed,
    JobNotFound,
    JobSkipped,
    RequestFailed,
)
from broker_sched.model.job import (
    DEFAULT_QUEUE,
    Job,
    needs_admission,
    new_id,
    read_job,
)
from broker_sched.model.priority import Priority
from broker_sched.model.states import Reason, State
from broker_sched.model.status import JobStatus
from broker_sched.model.times import read_duration
from broker_sched.model.workflow import LARGEST_WORKFLOW
from broker_sched.protocol.headers import LIMITS, SUBMITTED
from broker_sched.protocol.message import JSON, Message, persistent
from broker_sched.protocol.requests import OPERATIONS, Request, Response
from broker_sched.tasks.values import ANY, InvalidValue, ValueAdapter

JobLike = Job | Mapping[str, Any]
Envelope = tuple[str, Message]
"""A job's id, and the message that submits it."""

DIRECT_REPLY = "amq.rabbitmq.reply-to"

_NO_RESULT = {
    State.FAILED: JobFailed,
    State.CANCELLED: JobCancelled,
    State.EXPIRED: JobExpired,
    State.SKIPPED: JobSkipped,
}
_read_response = msgspec.json.Decoder(Response).decode


def make_job(given: str | JobLike, fields: Mapping[str, Any], max_size: int) -> Job:
    """A valid job with an id. Values that pydantic can write as JSON are welcome."""
    if isinstance(given, Job):
        given = {name: getattr(given, name) for name in Job.__struct_fields__}
    elif isinstance(given, str):
        given = {"task": given}
    elif not isinstance(given, Mapping):
        raise InvalidJob(f"expected a task name, a Job or a dict, not {type(given).__name__}")
    data = {name: value for name, value in {**given, **fields}.items() if value is not None}
    for name in ("delay", "timeout"):
        if name in data:
            data[name] = in_seconds(data[name])
    try:
        job = read_job(ANY.dump(data), max_size)
    except InvalidValue as invalid:
        raise InvalidJob(f"the job is invalid: {invalid}", Reason.INVALID_ARGUMENTS) from None
    return job if job.id else replace(job, id=new_id())


def in_seconds(duration: float | timedelta | str | None) -> float | None:
    if isinstance(duration, str):
        try:
            return read_duration(duration)
        except ValueError as error:
            raise InvalidJob(f"{error}, not {duration[:40]!r}") from None
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def seal(job: Job, names: Names, max_size: int, needs: Sequence[limits.Permit] = ()) -> Envelope:
    """`job` is valid and has an id. One that must wait goes straight to the tracker."""
    body = codec.encode(job)
    codec.check_limits(body, "job", max_size)
    headers: dict[str, Any] = {SUBMITTED: time.time_ns() // 1_000_000}
    if needs:
        headers[LIMITS] = codec.encode(needs).decode()
    exchange = names.admit if needs or needs_admission(job) else names.jobs
    priority = job.priority or int(Priority.MEDIUM)
    message = persistent(
        exchange, job.queue or DEFAULT_QUEUE, body, priority=priority, headers=headers
    )
    return str(job.id), message


def one_of_many(index: int, error: InvalidJob) -> InvalidJob:
    return InvalidJob(f"item {index}: {error}. No job was submitted", error.reason)


def request_message(
    names: Names,
    op: str,
    params: Mapping[str, Any] | bytes,
    correlation_id: str,
    seconds: float,
    headers: Mapping[str, str],
) -> Message:
    try:
        raw = params if isinstance(params, bytes) else ANY.dump(dict(params))
        body = codec.encode(Request(op, msgspec.Raw(raw)))
        codec.check_limits(body, "request", LARGEST_WORKFLOW + 1000)
    except (InvalidValue, UnicodeError) as error:
        raise RequestFailed(f"the parameters are invalid: {error}") from None
    properties = {
        "content_type": JSON,
        "reply_to": DIRECT_REPLY,
        "correlation_id": correlation_id,
        "headers": dict(headers),
        # A server that starts later must not act on what its sender has given up.
        "expiration": str(int(seconds * 1000)),
    }
    return Message(names.control, "", body, properties, best_effort=True)


def read_response(op: str, body: bytes) -> Any:
    response = _read_response(body)
    if (error := response.error) is None:
        adapter = OPERATIONS[op].result if op in OPERATIONS else Any
        return msgspec.json.decode(response.result, type=adapter)
    if error.code == "not_found":
        raise JobNotFound(error.message)
    raise RequestFailed(error.message, error.code)


def result_of(status: JobStatus, adapter: ValueAdapter) -> Any:
    """The result of a final job, or the exception that says why there is none."""
    if status.state is State.SUCCEEDED:
        try:
            return adapter.load(status.result)
        except InvalidValue as invalid:
            cause = f"job {status.id} succeeded, but its result does not fit the hint: {invalid}"
            raise InvalidJob(cause, Reason.INVALID_RESULT) from None
    cause = f": {status.error.type}: {status.error.message}" if status.error else ""
    error = _NO_RESULT[status.state](f"job {status.id} {status.state}{cause}", status)
    if status.error and status.error.traceback:
        error.add_note(f"\nOn worker {status.worker}:\n{status.error.traceback.rstrip()}")
    raise error
