"""Counters and histograms of what this server has recorded since it started."""

import bisect
import collections
from collections.abc import Iterator

from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model.states import State
from broker_sched.protocol.events import Event

BOUNDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 60.0, 300.0, 1800.0, 7200.0)
MOST_TASKS = 500
OTHER = "(other)"


class Histogram:
    """A histogram of seconds. prometheus_client's takes a lock for each value, and is too slow."""

    def __init__(self) -> None:
        self._counts = [0] * (len(BOUNDS) + 1)
        self.total = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds

    def buckets(self) -> Iterator[tuple[str, float]]:
        """Each upper bound, with how many values were at most that."""
        below = 0
        for bound, count in zip((*map(str, BOUNDS), "+Inf"), list(self._counts), strict=True):
            below += count
            yield bound, below


class TaskMetrics:
    def __init__(self) -> None:
        self.outcomes: collections.Counter[State] = collections.Counter()
        self.wait_time = Histogram()
        self.run_time = Histogram()


class Metrics:
    def __init__(self) -> None:
        self.tasks = {OTHER: TaskMetrics()}
        self.lateness = Histogram()

    def observe(self, work: UnitOfWork) -> None:
        for event in work.ended_by_workers + work.ended_by_server:
            metrics = self.tasks.get(event.task or OTHER) or self._metrics_for_new_task(event)
            metrics.outcomes[event.state] += 1
            if event.started_at is not None and event.finished_at is not None:
                metrics.run_time.add(max(event.finished_at - event.started_at, 0))
            if event.waited is not None:
                metrics.wait_time.add(event.waited)
        for seconds in work.tick_delays:
            self.lateness.add(max(seconds, 0))

    def _metrics_for_new_task(self, event: Event) -> TaskMetrics:
        """A name gets a label once a worker has run it, so a publisher cannot invent any."""
        if event.started_at is not None and event.task and len(self.tasks) <= MOST_TASKS:
            return self.tasks.setdefault(event.task, TaskMetrics())
        return self.tasks[OTHER]
