"""Sets up the SDK from the standard variables, unless the application has."""

import difflib
import functools
import logging
import os
from importlib.metadata import entry_points

from opentelemetry import trace
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider

from broker_sched import ConfigError
from broker_sched.builtin.tracing.exporting import PacedProcessor
from broker_sched.builtin.tracing.spans import Spans

log = logging.getLogger("broker_sched")

_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def find_spans(service: str | None, *, is_asked_for: bool) -> Spans | None:
    """Uses the application's own provider if it has set one, and else the `OTEL_*` variables.

    With a `service`, our provider becomes the global one, so that it gets the spans of tasks too.
    """
    chosen = trace.get_tracer_provider()
    if not isinstance(chosen, trace.ProxyTracerProvider):
        return _spans(chosen) if isinstance(chosen, TracerProvider) else None
    if not is_asked_for:
        return None
    if service is None:
        return _client_spans()
    if (ours := _from_environment(service)) is None:
        return None
    trace.set_tracer_provider(ours)
    return _spans(ours)


@functools.cache
def _client_spans() -> Spans | None:
    """A worker or server refuses to start with a wrong setting, but no submit may fail for it."""
    try:
        ours = _from_environment("broker-sched-client")
    except ConfigError as error:
        log.warning("tracing is off: %s", error)
        return None
    return None if ours is None else _spans(ours)


@functools.cache
def _spans(provider: TracerProvider) -> Spans | None:
    tracer = provider.get_tracer("broker_sched")
    return None if isinstance(tracer, trace.NoOpTracer) else Spans(tracer)


def _from_environment(service: str) -> TracerProvider | None:
    names = (_variable("TRACES_EXPORTER") or "otlp").replace(",", " ").split()
    if "none" in names or _variable("SDK_DISABLED") == "true":
        return None
    processors = [_processor(_otlp_exporter() if name == "otlp" else name) for name in names]
    resource = Resource.create({SERVICE_NAME: service}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    for processor in processors:
        provider.add_span_processor(processor)
    return provider


def _processor(name: str) -> PacedProcessor:
    known = entry_points(group="opentelemetry_traces_exporter")
    if name in known.names:
        try:
            return PacedProcessor(known[name].load()())
        except Exception as error:
            raise ConfigError(f"the OTEL_* variables do not suit {name}: {error}") from None
    if name == _OTLP["grpc"]:
        raise ConfigError(
            "OTEL_EXPORTER_OTLP_PROTOCOL is grpc: install opentelemetry-exporter-otlp-proto-grpc, "
            "or use http/protobuf"
        )
    hint = _did_you_mean(name, {"otlp", *known.names})
    raise ConfigError(f"OTEL_TRACES_EXPORTER: no installed package supplies {name!r}{hint}")


def _did_you_mean(name: str, known: set[str]) -> str:
    if close := difflib.get_close_matches(name, known, n=1):
        return f"; did you mean {close[0]!r}?"
    return f"; expected one of: {', '.join(sorted(known))}"


def _otlp_exporter() -> str:
    protocol = _variable("EXPORTER_OTLP_TRACES_PROTOCOL") or _variable("EXPORTER_OTLP_PROTOCOL")
    if protocol and protocol not in _OTLP:
        raise ConfigError(f"OTEL_EXPORTER_OTLP_PROTOCOL is http/protobuf or grpc, not {protocol!r}")
    return _OTLP[protocol or "http/protobuf"]


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()
