"""Sets up the SDK from the standard variables, unless the application has."""

import functools
import os
from importlib.metadata import entry_points

from opentelemetry import trace
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from broker_sched.model.errors import ConfigError, nearest
from broker_sched.tracing.spans import Spans

_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def spans(service: str | None, *, is_asked_for: bool) -> Spans | None:
    if not isinstance(chosen := trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return _spans(chosen) if isinstance(chosen, TracerProvider) else None
    if not is_asked_for or (ours := _from_environment(service or "broker-sched-client")) is None:
        return None
    if service is not None:
        trace.set_tracer_provider(ours)
    return _spans(ours)


@functools.cache
def _spans(provider: TracerProvider) -> Spans | None:
    tracer = provider.get_tracer("broker_sched")
    return None if isinstance(tracer, trace.NoOpTracer) else Spans(tracer)


@functools.cache
def _from_environment(service: str) -> TracerProvider | None:
    names = (_variable("TRACES_EXPORTER") or "otlp").replace(",", " ").split()
    if "none" in names or _variable("SDK_DISABLED") == "true":
        return None
    resource = Resource.create({SERVICE_NAME: service}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    known = entry_points(group="opentelemetry_traces_exporter")
    for name in (_otlp() if name == "otlp" else name for name in names):
        if name not in known.names:
            raise ConfigError(
                f"OTEL_TRACES_EXPORTER: no installed package supplies {name!r}"
                + nearest(name, {"otlp", *known.names} if name not in _OTLP.values() else ())
            )
        provider.add_span_processor(BatchSpanProcessor(known[name].load()()))
    return provider


def _otlp() -> str:
    protocol = _variable("EXPORTER_OTLP_TRACES_PROTOCOL") or _variable("EXPORTER_OTLP_PROTOCOL")
    if protocol and protocol not in _OTLP:
        raise ConfigError(f"OTEL_EXPORTER_OTLP_PROTOCOL is http/protobuf or grpc, not {protocol!r}")
    return _OTLP[protocol or "http/protobuf"]


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()
