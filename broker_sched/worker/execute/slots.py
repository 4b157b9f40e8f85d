"""The jobs that a worker holds: waiting by priority, or running in one of its slots.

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

_TOP = int(Priority.CRITICAL)


class Slots:
    def __init__(self, size: int, wake: Callable[[], object]) -> None:
        """`wake` is called, from any thread, when `collect` has something new."""
        self.size = size
        self.is_paused = False
        self.starts = 0
        self.most_starts: int | None = None
        self.reserves = False
        """Whether a freed slot stays reserved until `release`, so that its queue can compete."""
        self.newest_started = 0.0
        """When the youngest job that got a slot was picked. Older waiting ones were outranked."""
        self._wake = wake
        self._lock = threading.Lock()
        self._arrivals = itertools.count()
        self._waiting: list[tuple[int, int, Delivery]] = []
        self._running: set[Delivery] = set()
        self._reserved: set[Delivery] = set()
        self._finished: list[Finished] = []

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def running(self) -> list[Delivery]:
        with self._lock:
            return list(self._running)

    def waiting(self) -> list[Delivery]:
        """In the order in which they would start."""
        with self._lock:
            return [entry[2] for entry in sorted(self._waiting)]

    def add(self, delivery: Delivery) -> None:
        rank = -min(delivery.properties.priority or 0, _TOP)  # As the broker ranks it.
        with self._lock:
            heapq.heappush(self._waiting, (rank, next(self._arrivals), delivery))

    def fill(self) -> None:
        with self._lock:
            starting = list(iter(self._take, None))
        for delivery in starting:
            delivery.runner.start(delivery)

    def finish(self, delivery: Delivery, outcome: Outcome) -> Delivery | None:
        """Frees the slot. Returns the next job if the caller's own runner is to run it."""
        with self._lock:
            if delivery not in self._running:
                return None  # It was abandoned.
            self._running.remove(delivery)
            if self.reserves:
                self._reserved.add(delivery)
            self._finished.append((delivery, outcome, time.time()))
            is_first = len(self._finished) == 1
            following = self._take()
        if is_first:
            self._wake()
        if following is None or following.runner is delivery.runner:
            return following
        following.runner.start(following)
        return None

    def reserved(self) -> list[Delivery]:
        with self._lock:
            return list(self._reserved)

    def release(self, deliveries: list[Delivery]) -> None:
        with self._lock:
            self._reserved.difference_update(deliveries)

    def collect(self) -> list[Finished]:
        with self._lock:
            finished, self._finished = self._finished, []
        return finished

    def withdraw(self, chosen: Callable[[Delivery], bool] = lambda _: True) -> list[Delivery]:
        """Takes out waiting jobs."""
        with self._lock:
            entries = sorted(self._waiting)
            self._waiting = [entry for entry in entries if not chosen(entry[2])]
            return [entry[2] for entry in entries if chosen(entry[2])]

    def abandon(self) -> list[Delivery]:
        """Takes out the running jobs. Whatever they still come to is ignored."""
        with self._lock:
            running, self._running = list(self._running), set()
        return running

    def _take(self) -> Delivery | None:
        taken = len(self._running) + len(self._reserved)
        if not self._waiting or self.is_paused or taken >= self.size:
            return None
        if self.starts == self.most_starts:
            return None
        self.starts += 1
        delivery = heapq.heappop(self._waiting)[2]
        delivery.started_at = time.time()
        if delivery.picked_at > self.newest_started:
            self.newest_started = delivery.picked_at
        self._running.add(delivery)
        return delivery
