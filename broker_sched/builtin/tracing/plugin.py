"""The hooks of tracing. OpenTelemetry is not even imported until tracing is asked for."""

import os
import sys
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from broker_sched.hooks import Execution, Publish, Run, Tick, WorkerInfo, hookimpl

if TYPE_CHECKING:
    from broker_sched.builtin.tracing.spans import Spans

_SWITCHES = (
    "OTEL_TRACES_EXPORTER",
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
)

_worker: WorkerInfo | None = None
_activated: "Spans | None" = None
"""Kept, since the global provider can be set only once, and looking for it slows a short job."""


@hookimpl
def activate(role: str) -> bool:
    global _activated
    _activated = find_spans(service=f"broker-sched-{role}")
    return _activated is not None


@hookimpl
def on_worker_start(worker: WorkerInfo) -> None:
    global _worker
    _worker = worker


@hookimpl(tryfirst=True)
def wrap_publish(publish: Publish) -> AbstractContextManager[None] | None:
    spans = find_spans()
    return spans.publish(publish) if spans else None


@hookimpl
def request_headers() -> dict[str, str] | None:
    spans = find_spans()
    return spans.current_headers() if spans else None


@hookimpl(tryfirst=True)
def wrap_attempt(execution: Execution) -> AbstractContextManager[None] | None:
    spans = _activated or find_spans()
    return spans.attempt(execution, _worker) if spans else None


@hookimpl(tryfirst=True)
def wrap_execution(execution: Execution) -> AbstractContextManager[None] | None:
    spans = _activated or find_spans()
    return spans.task(execution) if spans else None


@hookimpl
def before_tick(tick: Tick) -> None:
    if spans := find_spans():
        tick.traceparent = spans.tick(tick)


@hookimpl
def before_run(run: Run) -> None:
    if spans := find_spans():
        run.traceparent = spans.reserve_run(run)


@hookimpl
def after_run(run: Run) -> None:
    if run.traceparent is None or run.traceparent == run.parent:
        return  # The server that started the run did not trace, so the run has no span.
    if spans := find_spans():
        spans.end_run(run)


def find_spans(service: str | None = None) -> "Spans | None":
    """Returns None while tracing is off.

    A client looks again at each submit, since an application may set up its provider at any time.
    A worker or server names its `service`.
    """
    is_asked_for = any(map(os.environ.get, _SWITCHES))
    if not is_asked_for and "opentelemetry.sdk.trace" not in sys.modules:
        return None
    from broker_sched.builtin.tracing import provider

    return provider.find_spans(service, is_asked_for=is_asked_for)
