"""The spans themselves, named and labelled by OpenTelemetry's conventions for messaging."""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.context import Context
from opentelemetry.propagators.textmap import TextMapPropagator
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import Link, Span, SpanContext, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from broker_sched import Skip
from broker_sched.hooks import Execution, Publish, Run, Tick, WorkerInfo

Attributes = dict[str, Any]
Manager = contextlib.AbstractContextManager[None]

_TRACEPARENT = "traceparent"
_RUN_HEADER = "sched-run"
_LINKS_HEADER = "sched-links"
_DEFAULT_FIELDS = {_TRACEPARENT, "tracestate", "baggage"}
_BY_TRACE_ID = ("ParentBased{root:TraceIdRatioBased{", "ParentBased{root:AlwaysOffSampler,")
_W3C = TraceContextTextMapPropagator()


class Spans:
    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer
        sampler = getattr(tracer, "sampler", ALWAYS_ON).get_description()
        self._obeys_parent = sampler.startswith("ParentBased{") and all(
            f"{kind}ParentNotSampled:AlwaysOffSampler" in sampler for kind in ("remote", "local")
        )
        """Whether a trace that is not sampled at its start stays so, and needs no spans."""
        self._samples_by_id = self._obeys_parent and sampler.startswith(_BY_TRACE_ID)
        """Whether the id of a new trace is all that decides about it."""

    def current_headers(self) -> dict[str, str]:
        """Returns the headers that continue the caller's trace."""
        headers: dict[str, str] = {}
        propagate.inject(headers)
        return headers

    @contextlib.contextmanager
    def publish(self, publish: Publish) -> Iterator[None]:
        """Makes one span for each job of a submit, and sets the job's headers to continue it."""
        caller = publish.caller_headers
        with contextlib.nullcontext() if caller is None else _Continuing(caller):
            started = self._start_publish_spans(publish)
            try:
                yield
            except BaseException as error:
                for span in started:
                    _fail(span, type(error).__name__)
                raise
            finally:
                for span in started:
                    span.end()

    def _start_publish_spans(self, publish: Publish) -> list[Span]:
        """Returns those that record. Jobs that are sure to have none share one `traceparent`."""
        sdk: Any = self._tracer
        parent = trace.get_current_span().get_span_context()
        draws_ids = self._samples_by_id and not parent.is_valid
        is_unsampled = self._obeys_parent and parent.is_valid and not parent.trace_flags.sampled
        inject, tracer = _injector(), self._tracer
        started: list[Span] = []
        unsampled_headers: dict[str, Any] = {}
        for job in publish.jobs:
            if draws_ids:
                trace_id = sdk.id_generator.generate_trace_id()
                is_unsampled = not sdk.sampler.should_sample(
                    None, trace_id, ""
                ).decision.is_sampled()
            if is_unsampled and unsampled_headers:
                job.headers.update(unsampled_headers)
                continue
            if draws_ids:
                tracer = self._tracer_for(trace_id, sdk.id_generator.generate_span_id())
            span = self._messaging_span(
                "publish",
                exchange=job.exchange,
                queue=job.queue,
                broker=publish.broker,
                job_id=job.id,
                labels={"task": job.task},
                tracer=tracer,
            )
            inject(job.headers, span)
            if is_unsampled:
                inject(unsampled_headers, span)
            if span.is_recording():
                started.append(span)
        return started

    def _tracer_for(self, trace_id: int, span_id: int) -> Any:
        """Returns a tracer whose next span has these ids."""
        tracer: Any = copy.copy(self._tracer)
        tracer.id_generator = _ReservedIds(trace_id, span_id)
        return tracer

    def attempt(self, execution: Execution, worker: WorkerInfo | None) -> Manager | None:
        return None if self._is_unsampled(execution) else self._attempt(execution, worker)

    def task(self, execution: Execution) -> Manager:
        """With no span, it still has the task's own spans and jobs continue the trace."""
        if self._is_unsampled(execution):
            return _Continuing(execution.headers)
        return self._task(execution)

    def _is_unsampled(self, execution: Execution) -> bool:
        traceparent = self._obeys_parent and execution.headers.get(_TRACEPARENT)
        return bool(traceparent) and str(traceparent)[-1] in "02468ace"

    @contextlib.contextmanager
    def _attempt(self, execution: Execution, worker: WorkerInfo | None) -> Iterator[None]:
        """Makes the span of a whole attempt, and sets the execution's headers to continue it."""
        job, headers = execution.job, execution.headers
        parent = _context_from(headers)
        span = self._messaging_span(
            "process",
            exchange=f"{worker.setting('namespace')}.route" if worker else "",
            broker=worker.broker if worker else None,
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
        for name in _fields_of(propagate.get_global_textmap()):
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
    def _task(self, execution: Execution) -> Iterator[None]:
        """Makes the span of the task's own code, and makes it the current one."""
        step = _step_of(execution)
        name = f"{execution.job.task} [{step}]" if step else execution.job.task
        with (
            _Continuing(execution.headers),
            # Only an exception's type is recorded, since its text may hold a secret.
            self._tracer.start_as_current_span(
                name, record_exception=False, set_status_on_exception=False
            ) as span,
        ):
            try:
                yield
            except BaseException as error:
                if not isinstance(error, Skip):
                    _fail(span, type(error).__name__)
                raise

    def tick(self, tick: Tick) -> str:
        """Sends the span that starts a tick's trace, and returns its `traceparent`."""
        labels = {"task": tick.task, "schedule": tick.schedule}
        span = self._messaging_span(
            "publish",
            exchange=tick.exchange,
            queue=tick.queue,
            job_id=tick.id,
            labels=labels,
            parent=Context(),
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
        tracer = self._tracer_for(ids.trace_id, ids.span_id)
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
        exchange: str,
        queue: str,
        job_id: str,
        labels: Attributes,
        broker: tuple[str, int] | None = None,
        parent: Context | None = None,
        links: Sequence[Link] = (),
        tracer: trace.Tracer | None = None,
    ) -> Span:
        is_publish = operation == "publish"
        attributes: Attributes = {
            "messaging.system": "rabbitmq",
            "messaging.operation.name": operation,
            "messaging.operation.type": "send" if is_publish else "process",
            "messaging.destination.name": f"{exchange}:{queue}" if exchange else queue,
            "messaging.rabbitmq.destination.routing_key": queue,
            "messaging.message.id": job_id,
        }
        if broker is not None:
            attributes["server.address"], attributes["server.port"] = broker
        return (tracer or self._tracer).start_span(
            f"{operation} {queue}",
            context=parent,
            kind=SpanKind.PRODUCER if is_publish else SpanKind.CONSUMER,
            attributes=attributes | _own_attributes(labels),
            links=links,
        )


class _ReservedIds(IdGenerator):
    """Gives a new span the ids that were reserved for it."""

    def __init__(self, trace_id: int, span_id: int) -> None:
        self._trace_id = trace_id
        self._span_id = span_id

    def generate_span_id(self) -> int:
        return self._span_id

    def generate_trace_id(self) -> int:
        return self._trace_id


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
    fields = _fields_of(propagate.get_global_textmap())
    # The usual case, without the propagators, which take longer than a short job.
    is_usual = fields <= _DEFAULT_FIELDS and fields.intersection(headers) == {_TRACEPARENT}
    if is_usual:
        return _read_traceparent(headers[_TRACEPARENT])
    return _W3C.extract(headers, propagate.extract(headers, Context()))


@functools.lru_cache(maxsize=8)
def _read_traceparent(traceparent: str) -> Context:
    return _W3C.extract({_TRACEPARENT: traceparent}, Context())


@functools.lru_cache(maxsize=1)
def _fields_of(propagator: TextMapPropagator) -> set[str]:
    return propagator.fields | _W3C.fields


def _context_of(traceparent: str | None) -> Context:
    return _context_from({_TRACEPARENT: traceparent} if traceparent else {})


class _Continuing:
    """Makes the trace in some headers the current one."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        self._headers = headers

    def __enter__(self) -> None:
        self._token = context.attach(_context_from(self._headers))

    def __exit__(self, *_: object) -> None:
        context.detach(self._token)


def _injector() -> Callable[[dict[str, Any], Span], None]:
    """Returns an `_inject` for the jobs of one submit. By default they share all but one header."""
    if _fields_of(propagate.get_global_textmap()) - _DEFAULT_FIELDS:
        return functools.partial(_inject, parent=None)
    shared: dict[str, Any] = {}
    propagate.inject(shared, trace.set_span_in_context(trace.INVALID_SPAN))

    def inject(headers: dict[str, Any], span: Span) -> None:
        if span.get_span_context().trace_state:
            _inject(headers, span, None)
        else:
            headers.update(shared, traceparent=_traceparent(span))

    return inject


def _inject(headers: dict[str, Any], span: Span, parent: Context | None) -> None:
    propagate.inject(headers, trace.set_span_in_context(span, parent))
    headers[_TRACEPARENT] = _traceparent(span)


def _own_attributes(labels: Attributes) -> Attributes:
    return {f"broker_sched.{name}": value for name, value in labels.items() if value}


def _fail(span: Span, error_type: str, message: str | None = None) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR, message)
