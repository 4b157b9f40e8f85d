"""Calls the plugins that wrap an attempt or observe its start."""

import copy

from broker_sched.hooks import Execution
from broker_sched.hooks.loading import Plugins
from broker_sched.hooks.observers import Observers
from broker_sched.hooks.subjects import job_event
from broker_sched.model.batch import outcome_of_each
from broker_sched.model.outcome import Outcome
from broker_sched.model.states import Reason
from broker_sched.protocol.headers import TRACEPARENT, traceparent_in
from broker_sched.tasks.batches import BatchExecution
from broker_sched.tasks.execution import enter_attempt, exit_attempt
from broker_sched.worker.delivery import Delivery, DeliveryBatch, Work


class Instrumentation:
    """Its methods run where the job does, never on the connection's loop."""

    def __init__(self, plugins: Plugins, observers: Observers) -> None:
        self._observers = observers
        self._attempt_wrappers = plugins.functions("wrap_attempt")
        self._execution_wrappers = plugins.functions("wrap_execution")
        self.is_needed = bool(
            self._attempt_wrappers or self._execution_wrappers or observers.watch("on_start")
        )

    def begin(self, work: Work, execution: Execution, *, in_child: bool) -> Outcome | None:
        """Returns a failure if a plugin raised and nothing must run. Call `end` in any case."""
        if not in_child:  # A child process calls `wrap_execution` itself.
            execution._wrappers = self._execution_wrappers
        if isinstance(work, Delivery):
            return self._begin_attempt(work, execution)
        failures = (self._begin_attempt(*attempt) for attempt in _attempts(work, execution))
        return next(filter(None, failures), None)

    def end(self, work: Work, execution: Execution, outcome: Outcome) -> Outcome:
        """Returns the outcome, or a failure in its place if a plugin raised."""
        if isinstance(work, Delivery):
            is_meant = work.is_cancelled or outcome.reason in (Reason.CANCELLED, Reason.NOT_NEEDED)
            return exit_attempt(execution, outcome, is_cancelled=is_meant)
        outcomes = outcome_of_each(outcome, len(work.starting))
        ends = list(zip(_attempts(work, execution), outcomes, strict=True))
        # A plugin's context managers may have to exit in the reverse of the order of entering.
        return Outcome(items=[self.end(*attempt, its) for attempt, its in reversed(ends)][::-1])

    def _begin_attempt(self, delivery: Delivery, execution: Execution) -> Outcome | None:
        failure = None
        if self._attempt_wrappers:
            failure = enter_attempt(execution, self._attempt_wrappers)
            _record_traceparent(delivery, execution)
        if self._observers.watch("on_start"):
            event = job_event(delivery.running_event(), execution.job.meta)
            self._observers.tell("on_start", event)
        return failure


def _attempts(batch: DeliveryBatch, execution: Execution) -> list[tuple[Delivery, Execution]]:
    assert isinstance(execution, BatchExecution)
    return list(zip(batch.starting, execution.members, strict=True))


def _record_traceparent(delivery: Delivery, execution: Execution) -> None:
    """Keeps a `traceparent` that a plugin has set, for the attempt's events."""
    if execution.headers.get(TRACEPARENT) == (delivery.properties.headers or {}).get(TRACEPARENT):
        return
    received = traceparent_in(delivery.properties.headers)
    own = traceparent_in(execution.headers)
    if own is None or own == received:
        return
    delivery.traceparent = own
    if received is None:  # Later attempts join the trace of this one.
        properties = copy.copy(delivery.properties)  # Several deliveries share that object.
        properties.headers = {**(properties.headers or {}), TRACEPARENT: own}
        delivery.properties = properties
