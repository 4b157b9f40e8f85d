"""The spans themselves, named and labelled by OpenTelemetry's conventions for messaging."""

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

from broker_sched.hooks import Execution, Publish, Run, Tick

Attributes = dict[str, Any]

_TRACEPARENT = "traceparent"
_RUN_HEADER = "sched-run"
_LINKS_HEADER = "sched-links"
_W3C = TraceContextTextMapPropagator()


class Spans:
    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    def current_headers(self) -> dict[str, str]:
        """Returns the headers that continue the caller's trace."""
        headers: dict[str, str] = {}
        propagate.inject(headers)
        return headers

    @contextlib.contextmanager
    def publish(self, publish: Publish) -> Iterator[None]:
        """Makes one span for each job of a submit, and sets the job's headers to continue it."""
        caller = publish.caller_headers
        with contextlib.nullcontext() if caller is None else _continuing(caller):
            started = []
            for job in publish.jobs:
                span = self._messaging_span(
                    "publish", queue=job.queue, job_id=job.id, labels={"task": job.task}
                )
                _inject(job.headers, span, parent=None)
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

    @contextlib.contextmanager
    def attempt(self, execution: Execution) -> Iterator[None]:
        """Makes the span of a whole attempt, and sets the execution's headers to continue it."""
        job, headers = execution.job, execution.headers
        parent = _context_from(headers)
        span = self._messaging_span(
            "process",
            queue=job.queue,
            job_id=job.id,
            labels={
                "task": job.task,
                "attempt": job.attempt,
                "run_id": headers.get(_RUN_HEADER),
                "step": _step_of(execution),
            },
            parent=parent,
            links=_links(parent, headers.get(_LINKS_HEADER, "")),
        )
        # What the propagators did not take over, such as another trace's state, must not go on.
        for name in propagate.get_global_textmap().fields | _W3C.fields:
            headers.pop(name, None)
        _inject(headers, span, parent)
        yield
        if error := execution.error:
            _fail(span, error.type, error.message)
            details = {
                "exception.type": error.type,
                "exception.message": error.message,
                "exception.stacktrace": error.traceback,
            }
            span.add_event("exception", {name: text for name, text in details.items() if text})
        span.end()

    @contextlib.contextmanager
    def task(self, execution: Execution) -> Iterator[None]:
        """Makes the span of the task's own code, and makes it the current one."""
        step = _step_of(execution)
        name = f"{execution.job.task} [{step}]" if step else execution.job.task
        with (
            _continuing(execution.headers),
            # Only an exception's type is recorded, since its text may hold a secret.
            self._tracer.start_as_current_span(
                name, record_exception=False, set_status_on_exception=False
            ) as span,
        ):
            try:
                yield
            except BaseException as error:
                _fail(span, type(error).__name__)
                raise

    def tick(self, tick: Tick) -> str:
        """Sends the span that starts a tick's trace, and returns its `traceparent`."""
        labels = {"task": tick.task, "schedule": tick.schedule}
        span = self._messaging_span(
            "publish", queue=tick.queue, job_id=tick.id, labels=labels, parent=Context()
        )
        span.end()
        return _traceparent(span)

    def reserve_run(self, run: Run) -> str:
        """Returns the `traceparent` of a span that `end_run` sends, perhaps from another server."""
        return _traceparent(self._tracer.start_span(f"run {run.name}", _context_of(run.parent)))

    def end_run(self, run: Run) -> None:
        """Sends the span of a whole run, under the ids that `reserve_run` chose."""
        ids = trace.get_current_span(_context_of(run.traceparent)).get_span_context()
        if not ids.trace_flags.sampled or run.finished_at is None:
            return
        tracer: Any = copy.copy(self._tracer)
        tracer.id_generator = _ReservedIds(ids)
        tracer.sampler = ALWAYS_ON
        labels = {"run_id": run.id, "state": str(run.state), "schedule": run.schedule}
        span = tracer.start_span(
            f"run {run.name}",
            _context_of(run.parent),
            attributes=_own_attributes(labels),
            start_time=int(run.started_at.timestamp() * 1e9),
        )
        if run.state == "failed":
            _fail(span, "RunFailed")
        span.end(int(run.finished_at.timestamp() * 1e9))

    def _messaging_span(
        self,
        operation: str,
        *,
        queue: str,
        job_id: str,
        labels: Attributes,
        parent: Context | None = None,
        links: Sequence[Link] = (),
    ) -> Span:
        is_publish = operation == "publish"
        attributes = {
            "messaging.system": "rabbitmq",
            "messaging.operation.name": operation,
            "messaging.operation.type": "send" if is_publish else "process",
            "messaging.destination.name": queue,
            "messaging.rabbitmq.destination.routing_key": queue,
            "messaging.message.id": job_id,
        }
        return self._tracer.start_span(
            f"{operation} {queue}",
            context=parent,
            kind=SpanKind.PRODUCER if is_publish else SpanKind.CONSUMER,
            attributes=attributes | _own_attributes(labels),
            links=links,
        )


class _ReservedIds(IdGenerator):
    """Gives a new span the ids that were reserved for it."""

    def __init__(self, ids: SpanContext) -> None:
        self._ids = ids

    def generate_span_id(self) -> int:
        return self._ids.span_id

    def generate_trace_id(self) -> int:
        return self._ids.trace_id


def _step_of(execution: Execution) -> str | None:
    """Returns the name of the job's step. The id of a step's job is RUN/STEP or RUN/STEP/ITEM."""
    if run_id := execution.headers.get(_RUN_HEADER):
        return execution.job.id.removeprefix(f"{run_id}/").partition("/")[0]
    return None


def _links(parent: Context, span_ids: str) -> list[Link]:
    """Returns links to the spans of a step's parents, which are all in the run's trace."""
    run = trace.get_current_span(parent).get_span_context()
    return [
        Link(SpanContext(run.trace_id, int(found, 16), is_remote=True, trace_flags=run.trace_flags))
        for found in re.findall("[0-9a-f]{16}", span_ids)
    ]


def _traceparent(span: Span) -> str:
    ids = span.get_span_context()
    return f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}"


def _context_from(headers: Mapping[str, str]) -> Context:
    """Reads `traceparent` whichever propagators are set, since servers send nothing else."""
    return _W3C.extract(headers, propagate.extract(headers, Context()))


def _context_of(traceparent: str | None) -> Context:
    return _context_from({_TRACEPARENT: traceparent} if traceparent else {})


@contextlib.contextmanager
def _continuing(headers: Mapping[str, str]) -> Iterator[None]:
    token = context.attach(_context_from(headers))
    try:
        yield
    finally:
        context.detach(token)


def _inject(headers: dict[str, Any], span: Span, parent: Context | None) -> None:
    propagate.inject(headers, trace.set_span_in_context(span, parent))
    headers[_TRACEPARENT] = _traceparent(span)


def _own_attributes(labels: Attributes) -> Attributes:
    return {f"broker_sched.{name}": value for name, value in labels.items() if value}


def _fail(span: Span, error_type: str, message: str | None = None) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR, message)
