"""Goes on with the sliced work that transactions have left in the store."""

import asyncio

from broker_sched.engine import follow_up
from broker_sched.loops import wait_for
from broker_sched.server.health import CONTINUER
from broker_sched.server.services.relay import Relay
from broker_sched.server.transactions import Transactions
from broker_sched.store.database import Database, until_available
from broker_sched.store.queries import continuations

# This also bounds how late it takes over what a dead server has left.
_LONGEST_SLEEP = 1.0
_PAUSE_IF_LOCKED = 0.01


class Continuer:
    def __init__(self) -> None:
        self._has_work = asyncio.Event()

    def wake(self) -> None:
        self._has_work.set()

    async def run(self, database: Database, transactions: Transactions, relay: Relay) -> None:
        position = follow_up.START
        while True:
            self._has_work.clear()
            if not await until_available(lambda: database.read(continuations.has_work)):
                await wait_for(self._has_work, _LONGEST_SLEEP)
                continue
            while True:
                # Or a large release would fill the outbox, ahead of jobs that are due.
                await wait_for(relay.has_room, 5)
                reached = await transactions.run_until_done(CONTINUER, follow_up.resume, position)
                if reached is None:
                    break
                position = reached
            await asyncio.sleep(_PAUSE_IF_LOCKED)
