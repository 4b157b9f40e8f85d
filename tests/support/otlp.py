"""Receives OTLP over HTTP on loopback, and decodes it with the protocol's own definitions."""

from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1 import trace_pb2

from tests.support.httpd import Httpd
from tests.support.lab import until


class Collector(Httpd):
    def __init__(self):
        self.spans = []
        super().__init__(self._receive)
        self.variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}

    def trace(self, trace_id, count):
        """Its spans by their start, once there are `count`."""

        def found():
            return sorted((s for s in self.spans if s.trace_id == trace_id), key=lambda s: s.start)

        try:
            until(lambda: len(found()) >= count)
        finally:
            print(*found(), sep="\n")
        assert len(found()) == count
        return found()

    def _receive(self, request):
        assert request.path == "/v1/traces"
        for batch in ExportTraceServiceRequest.FromString(request.body).resource_spans:
            service = _attributes(batch.resource)["service.name"]
            self.spans += [_span(s, service) for scope in batch.scope_spans for s in scope.spans]
        return 200, {}, b""


def _span(span, service):
    return SimpleNamespace(
        name=span.name,
        service=service,
        kind=trace_pb2.Span.SpanKind.Name(span.kind).removeprefix("SPAN_KIND_"),
        trace_id=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex() or None,
        links={link.span_id.hex() for link in span.links},
        start=span.start_time_unix_nano,
        end=span.end_time_unix_nano,
        has_failed=span.status.code == trace_pb2.Status.STATUS_CODE_ERROR,
        attributes=_attributes(span),
        events={event.name: _attributes(event) for event in span.events},
    )


def _attributes(owner):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in owner.attributes}
