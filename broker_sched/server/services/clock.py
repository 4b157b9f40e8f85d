"""Sleeps until something in the store is due: a job, a tick, or a rate limit's permit."""

import asyncio
import math
import time

from broker_sched.engine.timers import run_due
from broker_sched.loops import wait_for
from broker_sched.server.health import CLOCK
from broker_sched.server.services.relay import Relay
from broker_sched.server.transactions import Transactions
from broker_sched.store.database import Database, until_available
from broker_sched.store.queries.timers import next_due

# This also bounds how late it takes over what a dead server was waiting for.
_LONGEST_SLEEP = 1.0
_PAUSE_IF_LOCKED = 0.005


class Clock:
    def __init__(self) -> None:
        self._due_at = math.inf
        self._moved = asyncio.Event()

    def wake_at(self, moment: float) -> None:
        """Makes the clock look at the store by then."""
        if moment < self._due_at:
            self._due_at = moment
            self._moved.set()

    async def run(self, database: Database, transactions: Transactions, relay: Relay) -> None:
        started = time.monotonic()
        while True:
            self._due_at = math.inf
            with transactions.health.working(CLOCK, lambda: "the database cannot be read"):
                self.wake_at(await until_available(lambda: database.read(next_due)))
            self._moved.clear()
            look_again = time.monotonic() + _LONGEST_SLEEP
            while (wait := min(self._due_at - time.time(), look_again - time.monotonic())) > 0:
                await wait_for(self._moved, max(wait, 0.001))
                self._moved.clear()
            if self._due_at <= time.time():
                # While the broker cannot take more, jobs stay where they can be cancelled exactly.
                await wait_for(relay.has_caught_up, 5)
                # The wall clock may have been set since the start.
                started_at = time.time() - (time.monotonic() - started)
                if not await transactions.run_until_done(CLOCK, run_due, started_at - 1):
                    await asyncio.sleep(_PAUSE_IF_LOCKED)
