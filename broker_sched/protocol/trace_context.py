"""The W3C `traceparent`, which is stored and passed on even where tracing is off."""

import re
from collections.abc import Mapping
from typing import Any

HEADER = "traceparent"
MOST_LINKS = 128

_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
)


def traceparent_in(headers: Mapping[Any, Any] | None) -> str | None:
    if not headers or (value := headers.get(HEADER)) is None:
        return None
    match = _TRACEPARENT.match(as_text(value).strip().lower())
    return match and match[0]


def as_text(header: object) -> str:
    """Some AMQP clients send every header as bytes."""
    return header.decode(errors="replace") if isinstance(header, bytes) else str(header)


def trace_id(traceparent: str | None) -> str | None:
    return traceparent and traceparent[3:35]


def span_id(traceparent: str) -> str:
    return traceparent[36:52]
