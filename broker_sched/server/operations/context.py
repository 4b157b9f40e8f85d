"""What an operation works with."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.topology import Names
from broker_sched.client.session import ClientSession
from broker_sched.client.submitting import MessageBuilder
from broker_sched.model.errors import RequestFailed
from broker_sched.server.broker_session import BrokerSession
from broker_sched.server.count_cache import CountCache
from broker_sched.server.transactions import Transactions
from broker_sched.server.waiters import Waiters
from broker_sched.store.database import Database

log = logging.getLogger("broker_sched.server")


class Caller(NamedTuple):
    name: str
    """For the log of changes."""
    headers: dict[Any, Any] | None = None
    """With its trace, if it has one."""


CALLER: ContextVar[Caller] = ContextVar("broker_sched.caller")


def log_change(what: str, *values: object) -> None:
    log.info("%s, by %s", what % values, CALLER.get().name)


@dataclass
class Context:
    """It outlives connections, so that the store can be read while the broker is away."""

    name: str
    names: Names
    database: Database
    transactions: Transactions
    waiters: Waiters
    counts: CountCache
    queues: list[str]
    builder: MessageBuilder
    session: ClientSession
    carry_out: Callable[[str, bytes], Awaitable[Any]]
    broker: BrokerSession | None = None

    async def caught_up(self) -> None:
        if self.broker is None:
            raise ConnectionLost("the server is not connected")
        await self.broker.tracker.caught_up()

    async def catch_up(self) -> None:
        """Before an answer that rests on a job not being there."""
        try:
            await asyncio.wait_for(self.caught_up(), 5)
        except TimeoutError:
            raise RequestFailed(
                "the tracker is behind, so the server cannot tell yet; try again", "unavailable"
            ) from None

    async def freshen(self, seconds: float = 0.1) -> None:
        """So that an answer covers what was just submitted, unless the tracker is far behind."""
        if self.broker is not None and self.broker.tracker.lag < max(seconds, 1):
            with contextlib.suppress(TimeoutError, ConnectionLost):
                await asyncio.wait_for(self.caught_up(), seconds)

    async def depths(self, queues: Iterable[str]) -> dict[str, int]:
        return await self.broker.depths(queues) if self.broker else {}
