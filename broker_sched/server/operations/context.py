"""What an operation works with."""

import asyncio
import collections
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.topology import Names
from broker_sched.client.session import ClientSession
from broker_sched.client.submitting import MessageBuilder
from broker_sched.model.errors import RequestFailed
from broker_sched.protocol.fleet import DeclaredLimit, TaskRoute
from broker_sched.server.broker_session import BrokerSession
from broker_sched.server.count_cache import CountCache
from broker_sched.server.health import Health
from broker_sched.server.services.broker_watch import BrokerWatch
from broker_sched.server.services.task_counter import TaskCounter
from broker_sched.server.transactions import Transactions
from broker_sched.server.waiters import Waiters
from broker_sched.store.database import Database, StoreUnavailable
from broker_sched.store.queries import audit

log = logging.getLogger("broker_sched.server")

_CATCH_UP_SECONDS = 5


class Caller(NamedTuple):
    """Who sent the request that is being carried out."""

    name: str
    """For the audit log."""
    headers: dict[Any, Any] | None = None
    """The request's headers, which carry the caller's trace if it has one."""
    is_person: bool = False
    """Whether it came from the dashboard or a command, whose submits and signals are audited."""


CALLER: ContextVar[Caller] = ContextVar("broker_sched.caller")


@dataclass
class Context:
    """The parts of a server. They outlive a connection, so reads work while the broker is away."""

    name: str
    names: Names
    database: Database
    transactions: Transactions
    waiters: Waiters
    counts: CountCache
    queues: list[str]
    routes: dict[str, TaskRoute]
    """Of the tasks in the server's own app."""
    limits: list[DeclaredLimit]
    """Of the server's own app."""
    builder: MessageBuilder
    session: ClientSession
    carry_out: Callable[[str, bytes], Awaitable[Any]]
    health: Health
    until_relayed: Callable[[], Awaitable[None]]
    broker_watch: BrokerWatch
    task_counter: TaskCounter
    broker: BrokerSession | None = None
    repairs: collections.Counter[str] = field(default_factory=collections.Counter)
    """What the rescuer has repaired, by kind."""

    async def audit(self, what: str, *values: object) -> None:
        """Records a change that the caller has made, in the log and in the store."""
        change, source = what % values, CALLER.get().name
        log.info("%s, by %s", change, source)
        with contextlib.suppress(StoreUnavailable):  # The change itself has succeeded.
            await self.database.write(audit.add, source, change)

    async def audit_if_by_person(self, what: str, *values: object) -> None:
        """For what programs do all day, and which leaves a record of its own."""
        if CALLER.get().is_person:
            await self.audit(what, *values)

    async def catch_up(self) -> None:
        """Waits, for any time, until all that the broker has confirmed so far is recorded."""
        if self.broker is None:
            raise ConnectionLost("the server is not connected")
        await self.broker.tracker.catch_up()

    async def catch_up_or_refuse(self) -> None:
        """For an answer that rests on a job not being in the store."""
        try:
            await asyncio.wait_for(self.catch_up(), _CATCH_UP_SECONDS)
        except TimeoutError:
            raise RequestFailed(
                "the tracker is behind, so the server cannot tell yet; try again", "unavailable"
            ) from None

    async def try_to_catch_up(self, seconds: float = 0.1) -> None:
        """Lets an answer cover what was just submitted, unless the tracker is far behind."""
        if self.broker is not None and self.broker.tracker.lag < max(seconds, 1):
            with contextlib.suppress(TimeoutError, ConnectionLost):
                await asyncio.wait_for(self.catch_up(), seconds)

    async def try_to_hear_workers(self) -> None:
        """Lets an answer cover the heartbeats that have just been sent."""
        if self.broker is not None:
            with contextlib.suppress(TimeoutError, ConnectionLost):
                await asyncio.wait_for(self.broker.worker_registry.flush(), 0.1)

    async def depths(self, queues: Iterable[str]) -> dict[str, int]:
        """Empty if the broker cannot be asked."""
        return await self.broker.depths(queues) if self.broker else {}
