"""What goes around an attempt when tracing is on, or a plugin wraps or observes it."""

from typing import TYPE_CHECKING

from broker_sched.executors import plugin
from broker_sched.hooks import Execution
from broker_sched.hooks.loading import Plugins
from broker_sched.hooks.observers import Observers
from broker_sched.hooks.subjects import job_event
from broker_sched.model.outcome import Outcome
from broker_sched.protocol.headers import TRACEPARENT, traceparent_in
from broker_sched.worker.delivery import Delivery

if TYPE_CHECKING:
    from broker_sched.builtin.tracing.spans import Spans


class Instrumentation:
    """Its methods run where the job does, never on the connection's loop."""

    def __init__(self, plugins: Plugins, observers: Observers, spans: "Spans | None") -> None:
        self._observers = observers
        self._spans = spans
        self._wrappers = plugin.wrappers(plugins, spans)
        self.is_needed = bool(self._wrappers) or observers.watch("on_start")

    def begin(self, delivery: Delivery, execution: Execution, *, in_child: bool) -> None:
        if not in_child:  # A child has wrappers of its own.
            execution._wrappers = self._wrappers
        if self._spans is not None:
            self._begin_span(self._spans, delivery, execution)
        if self._observers.watch("on_start"):
            event = job_event(delivery.running_event(), execution.job.meta)
            self._observers.tell("on_start", event)

    def end(self, delivery: Delivery, outcome: Outcome) -> None:
        if self._spans is not None:
            self._spans.end(delivery.span, None if delivery.is_cancelled else outcome.error)

    def _begin_span(self, spans: "Spans", delivery: Delivery, execution: Execution) -> None:
        job_headers, headers = delivery.job_headers, delivery.properties.headers
        if job_headers.run:
            execution._step = delivery.id.removeprefix(f"{job_headers.run}/").partition("/")[0]
        labels = {
            "attempt": job_headers.attempt,
            "run_id": job_headers.run,
            "step": execution._step,
        }
        delivery.span, execution._trace = spans.attempt(
            headers, job_headers.links, delivery.queue, delivery.id, delivery.task_name, labels
        )
        delivery.traceparent = execution._trace[TRACEPARENT]
        if traceparent_in(headers) is None:  # Later attempts join the trace of this one.
            delivery.properties.headers = {
                **(headers or {}),
                TRACEPARENT: delivery.traceparent,
            }
