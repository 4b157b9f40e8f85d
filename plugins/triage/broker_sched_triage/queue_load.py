"""How busy a queue is, according to a server."""

from typing import Any, NamedTuple

from broker_sched import BrokerSchedError
from broker_sched.hooks import Submission
from broker_sched_triage.cache import Cache

_WINDOW = 60
_CACHE_SECONDS = 2
_NO_ANSWER_CACHE_SECONDS = 30


class QueueLoad(NamedTuple):
    depth: int = 0
    busy: int = 0
    slots: int = 0
    is_paused: bool = False
    done_per_minute: int = 0
    average_run_time: float | None = None

    def wait(self) -> float | None:
        """Estimates how many seconds a job at the end of the queue waits."""
        if self.is_paused or not self.slots:
            return None
        if not self.depth and self.busy < self.slots:
            return 0
        # Workers that were idle can do more than they did.
        possible = self.slots / self.average_run_time if self.average_run_time else 0
        rate = max(self.done_per_minute / 60, possible)
        return round(max(self.depth, 1) / rate, 1) if rate else None


class LoadReader:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # A missing answer is cached for longer, since each try makes a submit wait.
        self._answers = Cache[Any](
            lambda answer: _CACHE_SECONDS if answer else _NO_ANSWER_CACHE_SECONDS
        )

    def read(self, submission: Submission, queue: str) -> QueueLoad | None:
        """Returns a queue's load, or None if no server answers."""
        if (listed := self._ask(submission, "queues.list")) is None:
            return None
        found = next((each for each in listed["queues"] if each["name"] == queue), None)
        if found is None:
            return QueueLoad()
        load = QueueLoad(
            depth=found["depth"] or 0,
            busy=found["busy"],
            slots=found["slots"],
            is_paused=found["paused"],
        )
        if not load.slots:
            return load
        stats = self._ask(submission, "server.stats", queue=queue, window=_WINDOW)
        if not stats:
            return load
        done = stats["succeeded"] + stats["failed"]
        return load._replace(done_per_minute=done, average_run_time=stats["average_run_time"])

    def _ask(self, submission: Submission, op: str, **params: object) -> Any:
        def ask() -> Any:
            try:
                return submission.request(op, params, timeout=self._timeout)
            except (BrokerSchedError, TimeoutError):
                return None

        return self._answers.get((submission.namespace, op, *params.values()), ask)
