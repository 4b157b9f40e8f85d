"""OpenTelemetry, which is not even imported until it is asked for."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from broker_sched.protocol.headers import TRACEPARENT, traceparent_in
from broker_sched.protocol.message import Message

if TYPE_CHECKING:
    from broker_sched.builtin.tracing.spans import Spans

_SWITCHES = ("TRACES_EXPORTER", "EXPORTER_OTLP_ENDPOINT", "EXPORTER_OTLP_TRACES_ENDPOINT")
_NOTHING = contextlib.nullcontext()


def spans(service: str | None = None) -> "Spans | None":
    """None while tracing is off.

    The application's own provider comes first, and then the `OTEL_*` variables. A process of ours
    names its `service`, and so makes our provider the global one, for the spans of tasks.
    """
    is_asked_for = any(os.environ.get(f"OTEL_{name}") for name in _SWITCHES)
    if not is_asked_for and "opentelemetry.sdk.trace" not in sys.modules:
        return None
    from broker_sched.builtin.tracing import provider

    return provider.spans(service, is_asked_for=is_asked_for)


def publishing(
    envelopes: Sequence[tuple[str, Message]],
) -> contextlib.AbstractContextManager[object]:
    return found.publishing(envelopes) if (found := spans()) else _NOTHING


@contextlib.contextmanager
def publishing_for(
    caller: Mapping[Any, Any] | None, envelopes: Sequence[tuple[str, Message]]
) -> Iterator[None]:
    """For a server, which passes its caller's trace on even if it sends no spans itself."""
    if found := spans():
        with found.continuing(caller), found.publishing(envelopes):
            yield
        return
    if parent := traceparent_in(caller):
        for _, message in envelopes:
            message.properties["headers"][TRACEPARENT] = parent
    yield


def current_headers() -> dict[str, str]:
    return found.headers() if (found := spans()) else {}
