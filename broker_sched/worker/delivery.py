"""A job's message while this worker holds it, from its arrival to its acknowledgement.

What gets a slot is `Work`: one delivery, or a batch of them.
"""

import functools
import secrets
import time
from typing import Any, Protocol

import msgspec
import pika

from broker_sched.amqp.acks import Acks
from broker_sched.model import codec
from broker_sched.model.batch import outcome_of_each
from broker_sched.model.broadcast import INBOX, read_shard
from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import Job, id_from_property, identify, new_id, read_job
from broker_sched.model.job_log import Line, Log, LogBuffer
from broker_sched.model.outcome import CANCELLED, EXPIRED, Outcome, Progress
from broker_sched.model.states import State
from broker_sched.model.times import epoch, moment
from broker_sched.protocol.events import Event
from broker_sched.protocol.headers import SUBMITTED, read_job_headers
from broker_sched.protocol.message import Message
from broker_sched.tasks.batches import BatchExecution
from broker_sched.tasks.context import CurrentJob, Stretch
from broker_sched.tasks.definition import TaskDefinition
from broker_sched.tasks.execution import Execution

_LONGEST_LOG_PAUSE = 30


class Runner(Protocol):
    """Takes a job or a batch that has got a slot to its executor."""

    def start(self, work: "Work") -> None:
        """Starts the job, from any thread. The runner calls `Slots.finish` when it ends."""

    def cancel(self, work: "Work") -> None:
        """Interrupts the job, if its executor can do that."""


class Delivery:
    """A message, the job that it holds, and how far this attempt at the job has come."""

    # These defaults are on the class, because most deliveries keep them and this is the hot path.
    job: Job | None = None
    """None if the message is no valid job."""
    task: TaskDefinition | None = None
    """None if this worker does not know the job's task."""
    runner: Runner
    timeout: float | None = None
    batch_size = 0
    """The largest batch in which it may run, or 0 if its function takes no list."""
    gathers_until: float | None = None
    """Until when it waits for other jobs to join its batch."""
    stretch: Stretch | None = None
    """Set if the job is a durable function."""
    expires_at: float | None = None
    started_at: float | None = None
    """When the job got its slot."""
    has_begun = False
    """Whether its runner has taken it up, which is a moment after it got its slot."""
    _is_getting_ready = False
    """Whether its executor is still preparing, for example by starting a child process."""
    progress: Progress | None = None
    reported_progress: Progress | None = None
    log: LogBuffer | None = None
    """None until the task logs something."""
    _reported_lines = 0
    _log_reported_at = 0.0
    updates = 0
    """How many `running` events were sent."""
    is_cancelled = False
    saw_cancel = False
    """Whether the task's code has read `current_job().cancelled` and found it true."""
    is_settled = False
    """Whether the broker has confirmed all that follows from this delivery."""
    traceparent: str | None = None
    is_foreign = False
    """Whether the message comes from a queue of another system, so that the server has no copy."""
    waits = 0
    """In how many places the task is waiting for another job or a run."""

    def __init__(
        self,
        acks: Acks["Delivery"],
        method: Any,
        queue: str,
        properties: pika.BasicProperties,
        body: bytes,
    ) -> None:
        self.acks = acks
        self.tag: int = method.delivery_tag
        self.consumer_tag: str = method.consumer_tag
        self.is_redelivered: bool = method.redelivered
        self.queue = queue
        self.properties = properties
        self.body = body
        self.job_headers = read_job_headers(properties.headers)
        self.picked_at = self.waiting_since = time.time()
        acks.unsettled[self.tag] = self

    def read(self, max_size: int) -> InvalidJob | None:
        """Reads the job, and returns what is wrong with it, if anything. It always sets `id`."""
        problem = None
        try:
            job = self.job = read_job(self.body, max_size)
            self.task_name: str | None = job.task
            if job.expires_at is not None:
                self.expires_at = epoch(job.expires_at)
            given_id = job.id or id_from_property(self.properties.message_id)
        except InvalidJob as error:
            problem = error
            given_id, self.task_name, _ = identify(self.body, self.properties.message_id)
        self.is_anonymous = given_id is None
        """Whether the message came with no id, so that this worker made one up."""
        self.id = given_id or new_id()
        return problem

    @property
    def is_from_inbox(self) -> bool:
        """Whether the job is for this worker alone."""
        return self.queue.startswith(INBOX)

    @property
    def max_retries(self) -> int:
        """How many attempts may follow the first, with those that spent no retry."""
        assert self.job is not None
        assert self.task is not None
        given = self.job.max_retries
        return (self.task.retry.max_retries if given is None else given) + self.job_headers.spared

    @property
    def waited(self) -> float | None:
        """Seconds from when the attempt could run to its start, if its headers say when."""
        ready_ms = self.job_headers.ready_ms or (self.properties.headers or {}).get(SUBMITTED)
        if self.started_at is None or not isinstance(ready_ms, int) or ready_ms <= 0:
            return None
        return max(round(self.started_at - ready_ms / 1000, 4), 0)

    @property
    def may_show_as_running(self) -> bool:
        """Whether the server may be told now that the job is running."""
        if self.is_anonymous:  # After a crash it gets another id, and this one would stay running.
            return False
        if self.stretch is not None and (self.stretch.is_lost or not self.stretch.is_claimed):
            return False
        # A rate limit's period must not begin while a child process is still starting.
        return not self._holds_rate_permit() or (self.has_begun and not self._is_getting_ready)

    @property
    def fingerprint(self) -> tuple[object, ...]:
        """A value that is equal for a message and its redelivery."""
        properties = self.properties
        submitted = repr((properties.headers or {}).get(SUBMITTED))
        return (
            self.body,
            self.job_headers,
            submitted,
            properties.message_id,
            properties.reply_to,
            properties.correlation_id,
        )

    def begin_stretch(self) -> None:
        assert self.job is not None
        self.stretch = Stretch(
            id=secrets.token_hex(8),
            generation=self.job_headers.generation,
            restarts=self.job_headers.restarts,
            spared=self.job_headers.spared,
            max_retries=self.job.max_retries,
            expires_at=self.expires_at,
        )
        self.expires_at = None  # Only its journal can tell whether it has started before.

    def lose_stretch(self) -> None:
        """Keeps a running durable function from starting another step, and from being reported."""
        if self.stretch is not None and not self.stretch.is_lost:
            self.stretch.is_lost = True
            self.runner.cancel(self)

    def cancel(self) -> None:
        """Cancels a job that has a slot, as a notice would. Any thread may call it."""
        if self.stretch is not None:
            self.stretch.is_cancelled = True
        elif not self.is_cancelled:
            self.is_cancelled = True
            self.runner.cancel(self)

    def as_it_came(self) -> Message | None:
        """Of a foreign message, a copy for its own queue, if one can be made."""
        return None

    def smaller_dead_letter(self, exchange: str) -> Message | None:
        """Of a foreign message whose job is too large for the broker, what can still be kept."""
        return None

    def cancelled_or_expired(self, now: float | None = None) -> Outcome | None:
        """The outcome of a job that must not start after all, or None if it may start."""
        if self.is_cancelled:
            return CANCELLED
        if self.expires_at is not None and self.expires_at <= (time.time() if now is None else now):
            return EXPIRED
        return None

    def execution(self, max_result_size: int) -> Execution:
        """Begins the attempt, and returns what an executor needs to run it."""
        job = self.job
        task = self.task
        assert job is not None
        assert task is not None
        tick_ms, shard = self.job_headers.tick_ms, self.job_headers.shard
        current = CurrentJob(
            id=self.id,
            task=job.task,
            queue=self.queue,
            attempt=self.job_headers.attempt,
            max_retries=self.max_retries,
            meta=job.meta or {},
            tick=moment(tick_ms / 1000) if tick_ms else None,
            shard=read_shard(shard) if shard else None,
            _report=self._set_progress,
            _is_cancelled=self._ask_if_cancelled,
            _count_wait=self._count_wait,
            _stretch=self.stretch,
            _log=self._add_line,
        )
        execution = Execution(task, job, current, max_result_size, self.properties.headers)
        execution._cancel = self.cancel
        self.has_begun = True
        if self._holds_rate_permit():
            execution._on_untimed = functools.partial(setattr, self, "_is_getting_ready")
        return execution

    def event(self, state: State) -> Event:
        """An event with all that is known about this attempt so far."""
        headers = self.job_headers
        event = Event(
            id=self.id,
            state=state,
            queue=self.queue,
            task=self.task_name,
            generation=headers.generation,
            attempt=headers.attempt,
            restarts=headers.restarts,
            picked_at=self.picked_at,
            started_at=self.started_at,
            progress=self.progress,
            waited=self.waited,
            traceparent=self.traceparent,
        )
        if headers.admitted:
            event.admitted = True
            event.granted = bool(headers.granted)
        if (self.is_anonymous or self.is_foreign) and self.job is not None:
            event.job = msgspec.Raw(codec.without_bom(self.body))
            event.priority = self.properties.priority
        return event

    def running_event(self) -> Event:
        event = self.event(State.RUNNING)
        event.updates = self.updates
        return event

    def is_log_due(self, now: float) -> bool:
        """Whether to report the log of a running job. The longer it has run, the more seldom."""
        if self.log is None or self.log.written == self._reported_lines:
            return False
        started_at = self.started_at or now
        pause = min(1 + (now - started_at) / 10, _LONGEST_LOG_PAUSE)
        return now > max(started_at, self._log_reported_at) + pause

    def log_to_report(self) -> Log | None:
        """The whole log, if it has grown since the last call."""
        if self.log is None or self.log.written == self._reported_lines:
            return None
        log = self.log.snapshot()
        self._reported_lines, self._log_reported_at = log.written, time.time()
        return log

    def _holds_rate_permit(self) -> bool:
        if not self.job_headers.granted or self.task is None:
            return False
        return any(limit.rate for limit in self.task.limits)

    def _ask_if_cancelled(self) -> bool:
        self.saw_cancel = self.is_cancelled
        return self.saw_cancel

    def _count_wait(self, change: int) -> None:
        self.waits += change

    def _add_line(self, line: Line) -> None:
        (self.log or vars(self).setdefault("log", LogBuffer())).add(line)

    def _set_progress(self, progress: Progress) -> None:
        self.progress = progress


class DeliveryBatch:
    """Deliveries that run in one slot, in one call. To a runner it looks like one delivery."""

    has_begun = False

    def __init__(self, members: list[Delivery]) -> None:
        self.members = members
        self.starting = members
        """The members that were neither cancelled nor expired when the batch began."""
        self.runner = members[0].runner
        self.timeout = members[0].timeout
        self._stopped: dict[Delivery, Outcome] = {}

    @property
    def is_cancelled(self) -> bool:
        """One call cannot be stopped for some of its jobs."""
        return all(member.is_cancelled for member in self.starting)

    def cancelled_or_expired(self) -> Outcome | None:
        """Leaves out the jobs that must not start after all. Returns an outcome if none is left."""
        outcomes = ((member, member.cancelled_or_expired()) for member in self.members)
        self._stopped = {member: outcome for member, outcome in outcomes if outcome is not None}
        self.starting = [member for member in self.members if member not in self._stopped]
        return None if self.starting else CANCELLED

    def execution(self, max_result_size: int) -> BatchExecution:
        members = [member.execution(max_result_size) for member in self.starting]

        def on_untimed(is_untimed: bool) -> None:
            for member in members:
                if member._on_untimed is not None:
                    member._on_untimed(is_untimed)

        execution = BatchExecution(members)
        execution._on_untimed = on_untimed
        execution.job._is_cancelled = lambda: (
            self.is_cancelled and all(m.job.cancelled for m in members)
        )
        self.has_begun = True
        return execution

    def outcomes(self, outcome: Outcome) -> dict[Delivery, Outcome]:
        """The outcome of each member, given that of the call."""
        each = outcome_of_each(outcome, len(self.starting))
        return self._stopped | dict(zip(self.starting, each, strict=True))


Work = Delivery | DeliveryBatch
