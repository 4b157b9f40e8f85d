"""What an operation works with."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from broker_sched.model.errors import RequestFailed
from broker_sched.server.turns import Turns
from broker_sched.server.waiters import Waiters
from broker_sched.store.database import Database

log = logging.getLogger("broker_sched.server")


@dataclass
class Context:
    database: Database
    turns: Turns
    waiters: Waiters
    queues: list[str]
    caught_up: Callable[[], Awaitable[None]]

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
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.caught_up(), seconds)
