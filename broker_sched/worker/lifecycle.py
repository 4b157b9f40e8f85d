"""The life of a job in a worker, from its delivery to its acknowledgement.

1. Receive: read the message.
2. Decide: run the job, pass it to the server, hand it back or refuse it (`decide.py`).
3. Run: wait for a slot, and run in it. That yields an outcome (`execute/`).
4. Settle: turn the outcome into an event, and perhaps a retry or a dead letter (`settle.py`).
5. Acknowledge: publish those, and acknowledge the delivery after the confirm (`batching.py`).

Step 3 happens on the executors' threads. All others happen on the loop that owns the connections.
"""

import time

from broker_sched.model.errors import InvalidJob
from broker_sched.model.outcome import CANCELLED
from broker_sched.model.times import to_seconds
from broker_sched.protocol.notices import CANCEL_STRETCH, STOP_STRETCH
from broker_sched.tasks.registry import Registry
from broker_sched.worker import decide
from broker_sched.worker.consume.isolation import CrashIsolation, Redeliveries
from broker_sched.worker.consume.prefetch import PrefetchPolicy
from broker_sched.worker.decide import Decision, HandBack, PassToServer, Refuse, Start, WaitLonger
from broker_sched.worker.delivery import Delivery
from broker_sched.worker.execute.runners import Runners
from broker_sched.worker.execute.slots import Slots
from broker_sched.worker.notices import NoticeFollower
from broker_sched.worker.settle import Settler


class JobLifecycle:
    """Takes each of a worker's deliveries through the steps above."""

    def __init__(
        self,
        *,
        registry: Registry,
        max_job_size: int,
        notices: NoticeFollower,
        redeliveries: Redeliveries,
        slots: Slots,
        runners: Runners,
        settler: Settler,
        prefetch_policy: PrefetchPolicy,
    ) -> None:
        self._registry = registry
        self._max_job_size = max_job_size
        self._notices = notices
        self._redeliveries = redeliveries
        self._slots = slots
        self._runners = runners
        self._settler = settler
        self._prefetch_policy = prefetch_policy

    def receive(self, delivery: Delivery, isolation: CrashIsolation) -> None:
        """Reads a new delivery, decides what to do with it, and sets that going."""
        problem = delivery.read(self._max_job_size)
        if not delivery.is_redelivered:
            self._redeliveries.streak = 0
        elif self._redeliveries.adopt(delivery):
            return  # This worker started that attempt before it lost its connection.

        match self._decide(delivery, problem):
            case Start() as start:
                self._choose_runner(delivery, isolate=start.isolated)
                if start.alone:
                    isolation.run_alone(delivery)
                else:
                    self._slots.add(delivery)
            case PassToServer(permits, fair_key):
                self._settler.pass_to_server(delivery, permits, fair_key)
            case HandBack(is_suspect=False):
                self._settler.hand_back(delivery)
            case HandBack():
                isolation.pause_until_settled(delivery)
                self._settler.hand_back(delivery, is_suspect=True)
            case WaitLonger(seconds):
                self._settler.wait_longer(delivery, seconds)
            case Refuse(outcome):
                self._settler.settle(delivery, outcome, delivery.picked_at)

    def settle_finished(self) -> None:
        """Settles the jobs that have finished running since the last call."""
        finished = self._slots.collect()
        seconds = 0.0
        size = 0
        for delivery, outcome, finished_at in finished:
            seconds += finished_at - (delivery.started_at or finished_at)
            size += len(delivery.body) + len(outcome.result)
            self._settler.settle(delivery, outcome, finished_at)
        self._settler.batches.flush()
        self._prefetch_policy.observe(jobs=len(finished), seconds=seconds, size=size)

    # While a job waits or runs

    def report_running(self) -> None:
        """Sends an event for each running job that is new, has made progress or has logged.

        The worker calls this at intervals, and not when a job starts, so that a short job needs
        one event and not two.
        """
        batches = self._settler.batches
        if batches.is_backed_up:
            return  # Progress must not pile up while the broker is away or blocks.
        now = time.time()
        for delivery in self._slots.running():
            has_news = not delivery.updates or delivery.progress is not delivery.reported_progress
            is_log_due = delivery.is_log_due(now)
            if (has_news or is_log_due) and delivery.may_show_as_running:
                delivery.reported_progress = delivery.progress
                event = delivery.running_event()
                event.log = delivery.log_to_report() if is_log_due else None
                batches.add_event(event)
                delivery.updates += 1

    def apply_cancels(self) -> None:
        """Interrupts the running jobs that a notice has cancelled, and drops the waiting ones."""
        was_cancelled = {work for work in self._slots.work() if work.is_cancelled}
        for delivery in self._slots.waiting() + self._slots.running():
            self._apply_notices(delivery)
        for work in self._slots.work():
            if work.is_cancelled and work not in was_cancelled:
                work.runner.cancel(work)
        for delivery in self._slots.withdraw(lambda waiting: waiting.is_cancelled):
            self._settler.settle(delivery, CANCELLED, time.time())

    def _apply_notices(self, delivery: Delivery) -> None:
        if delivery.task is None and delivery.job_headers.has_started:
            return  # A worker that has the function lets it clean up.
        if (stretch := delivery.stretch) is None:
            delivery.is_cancelled = delivery.is_cancelled or self._notices.has_cancelled(delivery)
            return
        # A durable function is neither dropped nor interrupted, so that it can clean up.
        notice = self._notices.about_stretch(stretch.id)
        stretch.is_cancelled |= notice == CANCEL_STRETCH or self._notices.has_cancelled(delivery)
        if notice == STOP_STRETCH:
            delivery.lose_stretch()

    def _decide(self, delivery: Delivery, problem: InvalidJob | None) -> Decision:
        """Gathers the facts that the pure functions need, and asks those."""
        tasks = self._registry.tasks
        if delivery.job is not None:
            delivery.task = tasks.get(delivery.job.task)
            if delivery.task is not None and delivery.task.is_durable:
                delivery.begin_stretch()
            self._apply_notices(delivery)
        if (decision := decide.on_arrival(delivery, problem, time.time())) is not None:
            return decision
        is_suspect = False
        if delivery.is_redelivered:
            self._redeliveries.streak += 1  # Only here: a job that is not runnable does not count.
            is_suspect = self._redeliveries.is_suspect(delivery, self._notices.ran_alone)
        return decide.on_runnable(delivery, is_suspect=is_suspect, known_tasks=tasks)

    def _choose_runner(self, delivery: Delivery, *, isolate: bool) -> None:
        assert delivery.job is not None
        assert delivery.task is not None
        delivery.timeout = delivery.job.timeout or delivery.task.timeout
        executor = delivery.task.executor_for(delivery.timeout)
        delivery.runner = self._runners.pick(executor, isolate=isolate)
        if (batch := delivery.task.batch) is not None:
            is_single = isolate or delivery.job_headers.unbatched or delivery.is_from_inbox
            delivery.batch_size = 1 if is_single else batch.size
            # A job that has had its turn keeps another key's job out of the queue while it waits.
            if not (is_single or delivery.job_headers.gathered or delivery.job_headers.turn):
                delivery.waiting_since += to_seconds(batch.wait) or 0
                delivery.gathers_until = delivery.waiting_since
