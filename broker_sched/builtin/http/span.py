"""The client span of an HTTP call, labelled by OpenTelemetry's conventions for HTTP."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import httpx


@contextlib.contextmanager
def client_span(request: httpx.Request, port: int) -> Iterator[Callable[[int], None]]:
    """Covers a call with a span and passes the trace on, if a trace is in progress.

    It yields a function that records the status of the response.
    """
    if not _is_in_trace():
        yield lambda status: None
        return
    from opentelemetry import propagate, trace

    span = trace.get_tracer("broker_sched").start_span(
        request.method,
        kind=trace.SpanKind.CLIENT,
        attributes={
            "http.request.method": request.method,
            "server.address": request.url.host,
            "server.port": port,
            "url.full": str(request.url.copy_with(query=None, fragment=None)),
        },
    )

    def fail(error_type: str) -> None:
        span.set_attribute("error.type", error_type)
        span.set_status(trace.StatusCode.ERROR)

    def record_status(status: int) -> None:
        span.set_attribute("http.response.status_code", status)
        if status >= 400:
            fail(str(status))

    # Only an exception's type is recorded, since its text may hold a secret.
    with trace.use_span(
        span, end_on_exit=True, record_exception=False, set_status_on_exception=False
    ):
        headers: dict[str, str] = {}
        propagate.inject(headers)
        request.headers.update(headers)
        try:
            yield record_status
        except BaseException as error:
            fail(type(error).__name__)
            raise


def _is_in_trace() -> bool:
    if "opentelemetry.sdk.trace" not in sys.modules:  # Nothing else can send a span.
        return False
    from opentelemetry import trace

    return trace.get_current_span().get_span_context().is_valid
