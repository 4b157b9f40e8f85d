"""One writing transaction, and what it has set in motion so far."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from broker_sched.amqp.topology import Names
from broker_sched.protocol.events import Event
from broker_sched.protocol.message import Message
from broker_sched.store.sql import Row

if TYPE_CHECKING:
    from broker_sched.builtin.tracing.spans import Spans


class UnitOfWork:
    """Turns come one at a time, across all servers, so what one has read stays true."""

    def __init__(
        self,
        connection: sa.Connection,
        names: Names,
        max_job_size: int,
        spans: "Spans | None" = None,
    ) -> None:
        self.spans = spans
        self.connection = connection
        self.names = names
        self.max_job_size = max_job_size
        self.now = time.time()
        self.messages: list[Message] = []
        """For the outbox."""
        self.ended: list[str] = []
        """Ids of jobs and runs that a request may be waiting for."""
        self.due_at = math.inf
        """The earliest time that it gave the clock."""
        # For tallies, metrics, observers and traces.
        self.attempts: list[Event] = []
        """Those that workers have ended."""
        self.ended_here: list[Event] = []
        """Jobs that ended with no worker's word."""
        self.ended_runs: list[Row] = []
        self.lateness: list[float] = []
        # The work that `consequences.conclude` still has to do.
        self.ended_jobs: list[str] = []
        self.ended_ticks: list[tuple[str, float]] = []
        self.changed_limits: set[str] = set()
        self.changed_lines: dict[str, bytes] = {}

    def due(self, moment: float | None) -> float | None:
        if moment is not None and moment < self.due_at:
            self.due_at = moment
        return moment

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        lists: list[list[Any]] = [self.messages, self.ended, self.ended_jobs, self.ended_ticks]
        lists += self.ended_here, self.ended_runs, self.lateness
        lengths = [len(each) for each in lists]
        try:
            with self.connection.begin_nested():
                yield
        except Exception:
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]
            raise
