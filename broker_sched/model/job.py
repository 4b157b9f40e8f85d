"""A job: one request to run a task, in the one JSON shape that every client writes."""

import contextlib
import os
import re
import time
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from broker_sched.model import codec
from broker_sched.model.errors import InvalidJob
from broker_sched.model.priority import read_priority
from broker_sched.model.retry import MOST_RETRIES
from broker_sched.model.states import Reason
from broker_sched.model.times import LONGEST_WAIT, read_time

VERSION = 1
DEFAULT_QUEUE = "default"
LONGEST_NAME = 255

Name = Annotated[str, Meta(min_length=1, max_length=LONGEST_NAME)]
_Wait = Annotated[float, Meta(gt=0, le=LONGEST_WAIT)]

KEY_OPTIONS = ("unique", "debounce", "debounce_max")
_FOR_SERVERS = (*KEY_OPTIONS, "fair_key")
"""The fields that only a server needs. A worker of release 0.1 would refuse them."""

_MAY_BE_FOR_SERVERS = re.compile(
    rb'"unique"|"debounce|"fair_key"|\\u00'
)  # An escape spells any name.
_UNIQUE = ("retained", "unfinished", "unstarted")
_QUEUE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]{0,99}")


class Job(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A job as data. Its fields override the task's defaults."""

    task: Name
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    id: Name | None = None
    queue: str | None = None
    priority: Annotated[int, Meta(ge=1, le=10)] | str | None = None
    timeout: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    max_retries: Annotated[int, Meta(ge=0, le=MOST_RETRIES)] | None = None
    description: Annotated[str, Meta(max_length=1000)] | None = None
    meta: dict[str, Any] | None = None
    key: Name | None = None
    run_at: str | None = None
    delay: Annotated[float, Meta(le=LONGEST_WAIT)] | None = None
    expires_at: str | None = None
    v: Annotated[int, Meta(ge=1)] = VERSION
    unique: str | None = None
    """How long the key holds: retained (the default), unfinished or unstarted."""
    debounce: _Wait | None = None
    debounce_max: _Wait | None = None
    fair_key: Name | int | None = None
    """Jobs of one queue and priority take turns by this value. A number counts as its digits."""

    def to_dict(self) -> dict[str, Any]:
        """The job as plain JSON data, which `submit` accepts too."""
        data: dict[str, Any] = msgspec.to_builtins(self)
        return data


class _Outline(msgspec.Struct):
    """What can still be read from a job that is invalid or newer than we are."""

    id: Any = None
    task: Any = None
    v: Any = VERSION
    key: Any = None
    run_at: Any = None
    delay: Any = None
    fair_key: Any = None


_JOB = codec.Reader(Job, "job")
_read_outline = msgspec.json.Decoder(_Outline).decode
_read_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def read_job(body: bytes, max_size: int) -> Job:
    """Reads and checks a job's body. Raises `InvalidJob`."""
    try:
        job = _JOB.read(body, max_size)
    except InvalidJob as error:
        if error.reason is Reason.INVALID_JOB:
            _check_version(_outline(body).v)  # A newer format may have fields that we lack.
        raise
    if job.v != VERSION:
        _check_version(job.v)
    try:
        check_fields(job)
    except ValueError as error:
        raise InvalidJob(f"the job is invalid: {error}") from None
    return job


def check_fields(job: Job) -> None:
    """Checks what the types cannot, and brings each field into its one spelling."""
    for field, name in (("task", job.task), ("id", job.id), ("key", job.key)):
        if name is not None and "\0" in name:  # PostgreSQL cannot store it.
            raise ValueError(f"its {field} contains the character NUL")
    if job.fair_key is not None:
        job.fair_key = _name(str(job.fair_key))
        if job.fair_key is None:
            raise ValueError(f"its fair_key is 1 to {LONGEST_NAME} characters, and none is NUL")
    if type(job.priority) is str:
        job.priority = read_priority(job.priority)
    if job.queue is not None:
        job.queue = read_queue_name(job.queue)
    if job.run_at is not None:
        job.run_at = read_time(job.run_at, "run_at").isoformat()
        if job.delay is not None:
            raise ValueError("give run_at or delay, not both")
    if job.expires_at is not None:
        job.expires_at = read_time(job.expires_at, "expires_at").isoformat()
    if job.unique is not None or job.debounce or job.debounce_max:
        check_key_options(job)


def check_key_options(job: Job) -> None:
    if job.unique is not None:
        job.unique = job.unique.strip().lower()
        if job.unique not in _UNIQUE:
            raise ValueError(
                f"unique is retained, unfinished or unstarted, not {job.unique[:40]!r}"
            )
    if job.debounce is not None:
        for other in ("unique", "delay", "run_at"):
            if getattr(job, other) is not None:
                raise ValueError(f"give debounce or {other}, not both")
        if job.debounce_max is not None and job.debounce_max < job.debounce:
            raise ValueError(
                f"debounce_max cannot be less than debounce, but is {job.debounce_max:g} s "
                f"against {job.debounce:g} s"
            )
    elif job.debounce_max is not None:
        raise ValueError("debounce_max needs a debounce")
    if job.key is None:
        option = "debounce" if job.unique is None else "unique"
        raise ValueError(f"{option} needs a key, which says which submits belong together")


def with_id(body: bytes, job_id: str) -> bytes:
    """The body of a valid job with another id."""
    fields = _read_fields(codec.without_bom(body))
    return codec.encode(fields | {"id": job_id})


def without_expiry(body: bytes) -> bytes:
    if b"expires_at" not in body:
        return body
    fields = _read_fields(codec.without_bom(body))
    return codec.encode({name: value for name, value in fields.items() if name != "expires_at"})


def for_workers(body: bytes) -> bytes:
    """The body without the fields that are for servers."""
    if _MAY_BE_FOR_SERVERS.search(body):
        with contextlib.suppress(ValueError, RecursionError):  # It may be a dead letter's.
            fields = _read_fields(codec.without_bom(body))
            if not fields.keys().isdisjoint(_FOR_SERVERS):
                return codec.encode({k: v for k, v in fields.items() if k not in _FOR_SERVERS})
    return body


def needs_admission(job: "Job | _Outline") -> bool:
    """Whether only a server can tell when the job may run: it has a key, a time or a fair key."""
    has_time = job.run_at is not None or job.delay is not None
    return has_time or job.key is not None or job.fair_key is not None


def read_queue_name(name: str) -> str:
    if not _QUEUE_NAME.fullmatch(name := name.strip()):
        raise ValueError(
            f"a queue name is 1 to 100 letters, digits or any of '_.:-', not {name[:120]!r}"
        )
    return name


def identify(body: bytes, message_id: str | bytes | None) -> tuple[str | None, str | None, bool]:
    """The id and the task of any message, as far as it has them, and `needs_admission`.

    Workers and the tracker must agree on this, also for a body that is no valid job.
    """
    outline = _outline(body)
    return (
        _name(outline.id) or id_from_property(message_id),
        _name(outline.task),
        needs_admission(outline),
    )


def id_from_property(message_id: str | bytes | None) -> str | None:
    """The job id that an AMQP `message_id` stands for. A binary one is written in hex."""
    if isinstance(message_id, str) and "\0" in message_id:
        message_id = message_id.encode()
    if isinstance(message_id, bytes):
        return message_id.hex()[:LONGEST_NAME]
    return message_id or None


def new_id() -> str:
    """A version 7 UUID, with the time down to a quarter of a microsecond.

    Ids that grow with time keep the store's index compact, and order a debounced key's submits.
    """
    (ms, ns), bits = divmod(time.time_ns(), 1_000_000), os.urandom(8).hex()
    return f"{ms >> 16:08x}-{ms & 0xFFFF:04x}-7{ns // 245:03x}-8{bits[:3]}-{bits[4:]}"


def is_name(value: object) -> bool:
    return type(value) is str and 0 < len(value) <= LONGEST_NAME


def _check_version(version: object) -> None:
    if type(version) is int and version > VERSION:
        raise InvalidJob(
            f"the job has format version {version}, and this worker reads {VERSION}",
            Reason.UNKNOWN_TASK,
        )


def _outline(body: bytes) -> _Outline:
    try:
        return _read_outline(codec.without_bom(body))
    except (ValueError, RecursionError):
        return _Outline()


def _name(value: object) -> str | None:
    return str(value) if is_name(value) and "\0" not in str(value) else None
