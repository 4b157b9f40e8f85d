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
from broker_sched.worker.delivery import Delivery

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
        self._waiting: list[tuple[int, int, Delivery]] = []
        self._running: set[Delivery] = set()
        self._reserved: set[Delivery] = set()
        self._finished: list[Finished] = []

    def __len__(self) -> int:
        """How many jobs wait or run."""
        return len(self._waiting) + len(self._running)

    def running(self) -> list[Delivery]:
        with self._lock:
            return list(self._running)

    def waiting(self) -> list[Delivery]:
        """The jobs that have no slot yet, in the order in which they would start."""
        with self._lock:
            return [entry[2] for entry in sorted(self._waiting)]

    def was_overtaken(self, waiting: Delivery) -> bool:
        """Whether a job that arrived later than this one has got a slot."""
        return waiting.picked_at < self._newest_started_picked_at

    def add(self, delivery: Delivery) -> None:
        """Lets a job wait for a slot. It starts at a later `fill` or `finish`."""
        priority = min(delivery.properties.priority or 0, _HIGHEST_PRIORITY)  # As the broker does.
        with self._lock:
            heapq.heappush(self._waiting, (-priority, next(self._arrivals), delivery))

    def fill(self) -> None:
        """Starts waiting jobs in all free slots."""
        with self._lock:
            starting = list(iter(self._take_next, None))
        for delivery in starting:
            delivery.runner.start(delivery)

    def finish(self, delivery: Delivery, outcome: Outcome) -> Delivery | None:
        """Frees a job's slot. Returns the next job, if the caller's own runner is to run it."""
        with self._lock:
            if delivery not in self._running:
                return None  # It was abandoned.
            self._running.remove(delivery)
            if self.reserves_freed_slots:
                self._reserved.add(delivery)
            self._finished.append((delivery, outcome, time.time()))
            is_first = len(self._finished) == 1
            following = self._take_next()
        if is_first:
            self._on_finished()
        if following is None or following.runner is delivery.runner:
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
            return [entry[2] for entry in entries if chosen(entry[2])]

    def abandon(self) -> list[Delivery]:
        """Takes out the running jobs. They may go on, but their outcomes are ignored."""
        with self._lock:
            running = list(self._running)
            self._running = set()
        return running

    def _take_next(self) -> Delivery | None:
        """Gives a slot to the first waiting job, if one may start. The caller holds the lock."""
        taken = len(self._running) + len(self._reserved)
        if not self._waiting or self.is_paused or taken >= self.size:
            return None
        if self.starts == self.max_starts:
            return None
        self.starts += 1
        delivery = heapq.heappop(self._waiting)[2]
        delivery.started_at = time.time()
        if delivery.picked_at > self._newest_started_picked_at:
            self._newest_started_picked_at = delivery.picked_at
        self._running.add(delivery)
        return delivery
