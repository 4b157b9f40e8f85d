"""The AMQP headers of a job: our counters, and the W3C trace context.

The trace context is stored and passed on even where tracing is off.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

import msgspec

PREFIX = "sched-"
SUBMITTED = "sched-submitted-ms"
LIMITS = "sched-limits"
WAIT_UNTIL = "sched-wait-until-ms"
"""On a retry that is too far off for the ladder, and that a server is to hold."""
SUSPENSION = "sched-suspension"
"""On a durable function that a server is to hold until a wait is over."""
PARTS = "sched-parts"
"""On a request, that a large reply may come in parts. On a part, its number and their count."""
ORIGIN = "sched-origin"
"""On a foreign message that was handed back, its first exchange and routing key."""
OPERATOR = "sched-operator"
"""On a request that a person makes, who that is, for the audit log."""
TRACEPARENT = "traceparent"
# All properties share one 128 KiB frame, and a larger one closes the connection.
MOST_HEADER_BYTES = 64 * 1024
LARGEST_COUNT = 2**30
MOST_LINKS = 128

_VALID_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
)


class JobHeaders(msgspec.Struct, frozen=True, gc=False):
    """What a job's `sched-` headers say about its progress. A new job has none of them."""

    generation: int = 1
    """Raised by a replay."""
    attempt: int = 1
    restarts: int = 0
    """How often this attempt went back to the queue without an outcome."""
    suspect: int = 0
    """How often a worker vanished while it held the job."""
    unknown_ms: int = 0
    """How long the job has waited for a worker that knows its task."""
    admitted: int = 0
    """1 once a server has released it: its key and its time are dealt with."""
    granted: int = 0
    """1 while this attempt holds the permits of its limits."""
    tick_ms: int = 0
    """The time of the tick that made the job or its run."""
    ready_ms: int = 0
    """When a release or the end of a backoff let it run."""
    run: str = ""
    """The id of the run that the job is a step of."""
    links: str = ""
    """The span ids of a step's parents."""
    spared: int = 0
    """How many of its attempts have ended without spending a retry."""
    fair_key: str = ""
    """On its way to the server, the value that a worker has found at its task's `fair_by`."""
    fair: int = 0
    """1 if each attempt needs a turn. The store has the key."""
    turn: int = 0
    """1 once this attempt has had its turn."""
    unbatched: int = 0
    """1 once a whole batch has failed with the job in it."""
    gathered: int = 0
    """1 once this attempt has waited for a batch in some worker."""
    has_started: int = 0
    """1 once a durable function has had its journal: its expiry and rate limits are dealt with."""
    shard: str = ""
    """For a step of a broadcast, its index and the count, like "2/5"."""

    def to_amqp(self) -> dict[str, Any]:
        """The headers of the fields that differ from their defaults."""
        return {
            header: value
            for field, header in _HEADERS.items()
            if (value := getattr(self, field)) != getattr(_DEFAULTS, field)
        }


_DEFAULTS = JobHeaders()
_HEADERS = {field: PREFIX + field.replace("_", "-") for field in JobHeaders.__struct_fields__}
_FIELDS = {header: field for field, header in _HEADERS.items()}
_LONGEST_TEXTS = {"run": 100, "links": 4096, "fair_key": 255, "shard": 13}
_TIMES = ("tick_ms", "ready_ms")


def read_job_headers(headers: Mapping[Any, Any] | None) -> JobHeaders:
    """Reads our headers. Anybody can write them, so an implausible value is ignored."""
    if not headers or _FIELDS.keys().isdisjoint(headers):
        return _DEFAULTS
    found: dict[str, Any] = {}
    for header, value in headers.items():
        if (field := _FIELDS.get(header)) is None:
            continue
        if field in _LONGEST_TEXTS:
            if isinstance(value, str) and len(value) <= _LONGEST_TEXTS[field]:
                found[field] = value
        elif isinstance(value, int) and 0 < value < (1e14 if field in _TIMES else LARGEST_COUNT):
            found[field] = int(value)
    return JobHeaders(**found)


def submitted_at(headers: Mapping[Any, Any] | None, timestamp: int | None, now: float) -> float:
    """When the job was published: by our header, else the AMQP timestamp, else `now`."""
    if headers and isinstance(ms := headers.get(SUBMITTED), int) and 0 < ms < 1e13:
        return ms / 1000
    if timestamp is not None and 1e9 < timestamp < now - 1:
        return timestamp + 1.0  # It is rounded down, and a delay must not end early.
    return now


def traceparent_in(headers: Mapping[Any, Any] | None) -> str | None:
    """The valid `traceparent` among a message's headers, if there is one."""
    return read_traceparent(headers.get(TRACEPARENT)) if headers else None


def read_traceparent(value: object) -> str | None:
    """The value in its one spelling, or None if it is no valid `traceparent`."""
    return None if value is None else _standard_traceparent(as_text(value))


@functools.lru_cache(maxsize=8)  # A worker asks several times for each job.
def _standard_traceparent(text: str) -> str | None:
    match = _VALID_TRACEPARENT.match(text.strip().lower())
    return match and match[0]


def as_text(header: object) -> str:
    """A header's value as text. Some AMQP clients send every header as bytes."""
    return header.decode(errors="replace") if isinstance(header, bytes) else str(header)


def trace_id(traceparent: str | None) -> str | None:
    return traceparent and traceparent[3:35]


def span_id(traceparent: str) -> str:
    return traceparent[36:52]
