"""Our spans, named and labelled by OpenTelemetry's conventions for messaging and HTTP."""

import contextlib
import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import Link, Span, SpanContext, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from broker_sched.model.job import identify
from broker_sched.model.masking import masked
from broker_sched.model.outcome import Error
from broker_sched.protocol.headers import TRACEPARENT, as_text, traceparent_in
from broker_sched.protocol.message import Message

Attributes = dict[str, Any]

_W3C = TraceContextTextMapPropagator()


class Spans:
    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    def headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        propagate.inject(headers)
        return headers

    @contextlib.contextmanager
    def continuing(self, headers: Mapping[Any, Any] | None) -> Iterator[None]:
        token = context.attach(_context(headers))
        try:
            yield
        finally:
            context.detach(token)

    @contextlib.contextmanager
    def current(
        self, name: str, attributes: Attributes, kind: SpanKind = SpanKind.INTERNAL
    ) -> Iterator[Span]:
        """It records only an exception's type, since the text may hold a secret."""
        with self._tracer.start_as_current_span(
            name,
            kind=kind,
            attributes=attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except BaseException as error:
                _fail(span, type(error).__name__)
                raise

    def http_call(
        self, method: str, host: str, port: int, url: str
    ) -> contextlib.AbstractContextManager[Span]:
        where = {"server.address": host, "server.port": port, "url.full": url}
        return self.current(method, {"http.request.method": method} | where, SpanKind.CLIENT)

    def http_answer(self, span: Span, status: int) -> None:
        span.set_attribute("http.response.status_code", status)
        if status >= 400:
            _fail(span, str(status))

    @contextlib.contextmanager
    def publishing(self, envelopes: Sequence[tuple[str, Message]]) -> Iterator[None]:
        started = []
        for job_id, message in envelopes:
            task = identify(message.body, None)[1]
            span = self._messaging("publish", str(message.routing_key), job_id, task, {})
            _inject(message.properties["headers"], span, None)
            started.append(span)
        try:
            yield
        except BaseException as error:
            for span in started:
                _fail(span, type(error).__name__)
            raise
        finally:
            for span in started:
                span.end()

    def tick(self, schedule: str, queue: str, job_id: str, task: str | None) -> str:
        span = self._messaging("publish", queue, job_id, task, {"schedule": schedule}, Context())
        span.end()
        return traceparent(span)

    def attempt(
        self,
        headers: Mapping[Any, Any] | None,
        links: str,
        queue: str,
        job_id: str,
        task: str | None,
        more: Attributes,
    ) -> tuple[Span, dict[str, str]]:
        """Returns the span, and the headers that continue it."""
        parent = _context(headers)
        known = trace.get_current_span(parent).get_span_context()
        linked = [
            Link(SpanContext(known.trace_id, int(found, 16), True, known.trace_flags))
            for found in re.findall("[0-9a-f]{16}", links)
        ]
        span = self._messaging("process", queue, job_id, task, more, parent, linked)
        return span, _inject({}, span, parent)

    def end(self, span: Span, error: Error | None) -> None:
        if error is not None:
            error = masked(error)
            _fail(span, error.type, error.message)
            details = {"type": error.type, "message": error.message, "stacktrace": error.traceback}
            span.add_event("exception", {f"exception.{k}": v for k, v in details.items() if v})
        span.end()

    def reserve_run(self, name: str, parent: str | None) -> str:
        """The ids of a span that `end_run` sends, perhaps days later and from another server."""
        return traceparent(self._tracer.start_span(f"run {name}", _stored(parent)))

    def end_run(
        self,
        name: str,
        own: str,
        parent: str | None,
        times: tuple[float, float],
        attributes: Attributes,
    ) -> None:
        ids = trace.get_current_span(_stored(own)).get_span_context()
        if not ids.trace_flags.sampled:
            return
        tracer: Any = copy.copy(self._tracer)
        tracer.id_generator, tracer.sampler = _Reserved(ids), ALWAYS_ON
        began, ended = (int(seconds * 1e9) for seconds in times)
        span = tracer.start_span(
            f"run {name}", _stored(parent), attributes=_ours(attributes), start_time=began
        )
        if attributes["state"] == "failed":
            _fail(span, "RunFailed")
        span.end(ended)

    def _messaging(
        self,
        operation: str,
        queue: str,
        job_id: str,
        task: str | None,
        more: Attributes,
        parent: Context | None = None,
        links: Sequence[Link] = (),
    ) -> Span:
        is_sent = operation == "publish"
        attributes = {
            "messaging.system": "rabbitmq",
            "messaging.operation.name": operation,
            "messaging.operation.type": "send" if is_sent else "process",
            "messaging.destination.name": queue,
            "messaging.rabbitmq.destination.routing_key": queue,
            "messaging.message.id": job_id,
        }
        kind = SpanKind.PRODUCER if is_sent else SpanKind.CONSUMER
        return self._tracer.start_span(
            f"{operation} {queue}", parent, kind, attributes | _ours({"task": task} | more), links
        )


class _Reserved(IdGenerator):
    def __init__(self, ids: SpanContext) -> None:
        self._ids = ids

    def generate_span_id(self) -> int:
        return self._ids.span_id

    def generate_trace_id(self) -> int:
        return self._ids.trace_id


def traceparent(span: Span) -> str:
    ids = span.get_span_context()
    return f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}"


def _context(headers: Mapping[Any, Any] | None) -> Context:
    """`traceparent` counts whichever propagators are set, since servers send nothing else."""
    carrier = {k: as_text(v) for k, v in (headers or {}).items() if type(v) in (str, bytes)}
    if own := traceparent_in(headers):
        carrier[TRACEPARENT] = own
    return _W3C.extract(carrier, propagate.extract(carrier, Context()))


def _stored(parent: str | None) -> Context:
    return _context({TRACEPARENT: parent})


def _inject(headers: dict[str, Any], span: Span, parent: Context | None) -> dict[str, Any]:
    propagate.inject(headers, trace.set_span_in_context(span, parent))
    headers[TRACEPARENT] = traceparent(span)
    return headers


def _ours(attributes: Attributes) -> Attributes:
    return {f"broker_sched.{name}": value for name, value in attributes.items() if value}


def _fail(span: Span, kind: str, message: str | None = None) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR, message)
