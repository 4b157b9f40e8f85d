"""The jobs that a worker holds: waiting in order of priority, or running in one of its slots.

The thread that ends a job takes the next one itself. Going through the connection's loop for
each job would cost more than a short job does.
"""

import heapq
import itertools
import threading
import time
from collections.abc import Callable

from broker_sched.model.outcome import Outcome
from broker_sched.model.priority import Priority
from broker_sched.worker.delivery import Delivery, DeliveryBatch, Work
from broker_sched.worker.execute.gathering import Entry, Gathering

Finished = tuple[Delivery, Outcome, float]
"""A job that has run, its outcome, and when it ended."""

_HIGHEST_PRIORITY = int(Priority.CRITICAL)


class Slots:
    """Gives free slots to waiting jobs. Any thread may call its methods."""

    def __init__(self, size: int, on_finished: Callable[[], object]) -> None:
        """`on_finished` is called, from any thread, when `collect` has something new."""
        self.size = size
        self.is_paused = False
        """While it is set, no job starts."""
        self.starts = 0
        self.max_starts: int | None = None
        """After this many jobs no more start, because the process is to be recycled."""
        self.reserves_freed_slots = False
        """Whether a freed slot stays empty until `release`, so that its queue can send a job."""
        self._newest_started_picked_at = 0.0
        self._on_finished = on_finished
        self._lock = threading.Lock()
        self._arrivals = itertools.count()
        self._waiting: list[Entry] = []
        self._gathering = Gathering()
        self._running: set[Work] = set()
        self._reserved: set[Delivery] = set()
        self._finished: list[Finished] = []

    def __len__(self) -> int:
        """How many slots are in use, and how many jobs wait for a slot of their own."""
        return len(self._waiting) + len(self._running)

    def work(self) -> list[Work]:
        """What runs in each slot that is in use."""
        with self._lock:
            return list(self._running)

    def occupants(self) -> list[Delivery]:
        """One job for each slot that is in use. A batch's first job stands for it."""
        return [_jobs_of(work)[0] for work in self.work()]

    def running(self) -> list[Delivery]:
        return [delivery for work in self.work() for delivery in _jobs_of(work)]

    def waiting(self) -> list[Delivery]:
        """The jobs that have no slot yet, in the order in which they would start."""
        with self._lock:
            return [entry[2] for entry in sorted([*self._waiting, *self._gathering.entries()])]

    def gathering(self) -> list[Delivery]:
        """Those of the waiting jobs that will run in a batch."""
        with self._lock:
            return [entry[2] for entry in self._gathering.entries()]

    def was_overtaken(self, waiting: Delivery) -> bool:
        """Whether a job that arrived later than this one has got a slot."""
        return waiting.picked_at < self._newest_started_picked_at

    def add(self, delivery: Delivery) -> None:
        """Lets a job wait for a slot. It starts at a later `fill` or `finish`."""
        priority = min(delivery.properties.priority or 0, _HIGHEST_PRIORITY)  # As the broker does.
        with self._lock:
            entry = -priority, next(self._arrivals), delivery
            if delivery.batch_size:
                self._gathering.add(entry)
            else:
                heapq.heappush(self._waiting, entry)

    def fill(self) -> None:
        """Starts waiting jobs in all free slots."""
        with self._lock:
            starting = list(iter(self._take_next, None))
        for work in starting:
            work.runner.start(work)

    def hurry_batches(self) -> None:
        """Lets the batches that are gathering start as they are."""
        with self._lock:
            for group in self._gathering.groups.values():
                group.ripe_at = 0
        self.fill()

    def finish(self, work: Work, outcome: Outcome) -> Work | None:
        """Frees a slot. Returns the next work, if the caller's own runner is to run it."""
        with self._lock:
            if work not in self._running:
                return None  # It was abandoned.
            self._running.remove(work)
            if self.reserves_freed_slots:
                self._reserved.add(_jobs_of(work)[0])
            is_first, now = not self._finished, time.time()
            if isinstance(work, Delivery):
                self._finished.append((work, outcome, now))
            else:
                self._finished += [(job, its, now) for job, its in work.outcomes(outcome).items()]
                self._gathering.expect_more_like(work, now)
            following = self._take_next()
        if is_first:
            self._on_finished()
        if following is None or following.runner is work.runner:
            return following
        following.runner.start(following)
        return None

    def reserved(self) -> list[Delivery]:
        """The finished jobs whose slots are still kept empty."""
        with self._lock:
            return list(self._reserved)

    def release(self, deliveries: list[Delivery]) -> None:
        """Frees the reserved slots of these jobs."""
        with self._lock:
            self._reserved.difference_update(deliveries)

    def collect(self) -> list[Finished]:
        """Takes out the jobs that have finished since the last call."""
        with self._lock:
            finished = self._finished
            self._finished = []
        return finished

    def withdraw(self, chosen: Callable[[Delivery], bool] = lambda _: True) -> list[Delivery]:
        """Takes out the chosen waiting jobs, or else all of them."""
        with self._lock:
            entries = sorted(self._waiting)
            self._waiting = [entry for entry in entries if not chosen(entry[2])]
            withdrawn = [entry for entry in entries if chosen(entry[2])]
            return [entry[2] for entry in sorted(withdrawn + self._gathering.withdraw(chosen))]

    def abandon(self) -> list[Delivery]:
        """Takes out the running jobs. They may go on, but their outcomes are ignored."""
        with self._lock:
            running, self._running = self._running, set()
        return [delivery for work in running for delivery in _jobs_of(work)]

    def _take_next(self) -> Work | None:
        """Gives a slot to the first waiting work, if any may start. The caller holds the lock."""
        taken = len(self._running) + len(self._reserved)
        if self.is_paused or taken >= self.size or self.starts == self.max_starts:
            return None
        if self._gathering.groups and (batch := self._take_batch()):
            return batch
        if not self._waiting:
            return None
        self.starts += 1
        delivery = heapq.heappop(self._waiting)[2]
        delivery.started_at = time.time()
        if delivery.picked_at > self._newest_started_picked_at:
            self._newest_started_picked_at = delivery.picked_at
        self._running.add(delivery)
        return delivery

    def _take_batch(self) -> DeliveryBatch | None:
        now = time.time()
        group = self._gathering.first_ripe(now)
        if group is None or (self._waiting and self._waiting[0] < group.entries[0]):
            return None
        starts_left = group.size if self.max_starts is None else self.max_starts - self.starts
        batch = self._gathering.take(group, min(group.size, starts_left))
        self.starts += len(batch.members)
        for delivery in batch.members:
            delivery.started_at = now
        self._running.add(batch)
        return batch


def _jobs_of(work: Work) -> list[Delivery]:
    return [work] if isinstance(work, Delivery) else work.members
