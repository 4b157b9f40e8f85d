"""One writing transaction, and what must happen before and after its commit."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

from broker_sched.amqp.topology import Names
from broker_sched.hooks.observers import Observers
from broker_sched.protocol.events import Event
from broker_sched.protocol.message import Message
from broker_sched.store.sql import Connection, Row


class UnitOfWork:
    """Units of work run one at a time, across all servers, so what one has read stays true."""

    def __init__(
        self, connection: Connection, names: Names, max_job_size: int, plugins: Observers
    ) -> None:
        self.connection = connection
        self.names = names
        self.max_job_size = max_job_size
        self.plugins = plugins
        self.now = time.time()

        # What `follow_up.finish` must still do before the commit.
        self.jobs_to_close: list[str] = []
        self.ended_ticks: list[tuple[str, float]] = []
        """The schedule's name and the time of each tick whose job or run has ended."""
        self.changed_limits: set[str] = set()
        """The keys of limits that may have a permit to give."""
        self.changed_wait_queues: dict[str, bytes] = {}
        """The wait queues that have gained a job, each with the permits that it needs."""

        # What the server acts on after the commit.
        self.messages: list[Message] = []
        """For the relay to publish. They are in the outbox until the broker confirms them."""
        self.finished_ids: list[str] = []
        """The jobs and runs that a request may be waiting for."""
        self.earliest_timer = math.inf
        """When the clock must wake, at the latest."""

        # What statistics, metrics and plugins are told.
        self.ended_by_workers: list[Event] = []
        """The attempts that workers have ended."""
        self.ended_by_server: list[Event] = []
        """The jobs that ended with no report from a worker."""
        self.ended_runs: list[Row] = []
        self.tick_delays: list[float] = []
        """How many seconds late each tick fired."""

    def wake_clock_at(self, moment: float) -> float:
        """Makes sure that the clock looks at the store by then. Returns `moment`, to be stored."""
        self.earliest_timer = min(self.earliest_timer, moment)
        return moment

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[None]:
        """Undoes what its block did, in the store and here, if the block raises."""
        lists: list[list[Any]] = [value for value in vars(self).values() if type(value) is list]
        lengths = [len(each) for each in lists]
        try:
            with self.connection.begin_nested():
                yield
        except Exception:
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]
            raise
