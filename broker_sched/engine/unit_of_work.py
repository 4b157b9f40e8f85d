"""One writing transaction, and what must happen before and after its commit."""

import contextlib
import copy
import math
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from broker_sched.amqp.topology import Names
from broker_sched.engine.budget import Budget
from broker_sched.hooks.observers import Observers
from broker_sched.model.continuation import Continuation
from broker_sched.protocol.events import Event
from broker_sched.protocol.message import Message
from broker_sched.store.queries import locks
from broker_sched.store.sql import Connection, NeedsExclusive, Row, savepoint

Decision = TypeVar("Decision", bound=Callable[..., Any])

# PostgreSQL's table of locks has room for some thousands, for all servers together.
_MOST_LOCKS = 500


def concurrent(decide: Decision) -> Decision:
    """Marks an engine function that may run while other servers write. It locks what it decides."""
    vars(decide)["is_concurrent"] = True
    return decide


def is_concurrent(decide: Callable[..., Any]) -> bool:
    return getattr(decide, "is_concurrent", False)


class UnitOfWork:
    """Unless its function is `concurrent`, it is the only one, so what it has read stays true."""

    def __init__(
        self, connection: Connection, names: Names, max_job_size: int, plugins: Observers
    ) -> None:
        self.connection = connection
        self.names = names
        self.max_job_size = max_job_size
        self.plugins = plugins
        self.now = time.time()
        self.budget = Budget()
        self._locked: set[str] = set()

        # What `follow_up.finish` must still do before the commit.
        self.jobs_to_close: list[str] = []
        self.runs_to_close: list[str] = []
        self.todo: list[Continuation] = []
        self.changed_limits: dict[str, dict[str, bytes]] = {}
        """The limits that may have a permit to give. Each has the wait queues that have gained a
        job and start at this limit, by name, with the permits that they need."""
        self.changed_queues: set[str] = set()
        """The queues in which a job may now get its turn."""

        # What the server acts on after the commit.
        self.messages: list[Message] = []
        """For the relay to publish. They are in the outbox until the broker confirms them."""
        self.finished_ids: list[str] = []
        """The jobs and runs that a request may be waiting for."""
        self.earliest_timer = math.inf
        """When the clock must wake, at the latest."""
        self.has_left_work = False
        """Whether it has stored continuations."""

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

    def note_changed_limit(self, key: str) -> dict[str, bytes]:
        return self.changed_limits.setdefault(key, {})

    def try_to_lock(self, subjects: Collection[str]) -> set[str]:
        """Returns those of the subjects on which no other transaction works until this one ends."""
        if locks.is_exclusive(self.connection):
            return set(subjects)
        wanted = set(subjects) - self._locked
        if wanted and len(self._locked) + len(wanted) <= _MOST_LOCKS:
            self._locked |= locks.try_to_lock(self.connection, wanted)
        return self._locked.intersection(subjects)

    def note_locked(self, subject: str) -> None:
        self._locked.add(subject)

    def require_exclusive(self) -> None:
        """Has the whole unit of work start over as the only one, unless it is that already."""
        if not locks.is_exclusive(self.connection):
            raise NeedsExclusive

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[None]:
        """Undoes what its block did, in the store and here, if the block raises."""
        saved = {k: copy.copy(v) for k, v in vars(self).items() if isinstance(v, list | set)}
        changed_limits = {key: dict(queues) for key, queues in self.changed_limits.items()}
        try:
            with savepoint(self.connection):
                yield
        except Exception:
            vars(self).update(saved, changed_limits=changed_limits)
            raise
