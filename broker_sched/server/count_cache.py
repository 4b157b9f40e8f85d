"""Counts that are exact while they are quick, and otherwise a few seconds old."""

import asyncio
import contextlib
import time
from typing import Generic, TypeVar

from broker_sched.loops import all_of, wait_for
from broker_sched.store.database import Database, StoreUnavailable
from broker_sched.store.queries import counts

T = TypeVar("T")

# The pause between two slow counts, in multiples of the time that the last one took.
_PAUSE_IF_ASKED = 4
_PAUSE_IF_NOT = 200


class _CachedCount(Generic[T]):
    def __init__(self, database: Database, count: counts.Count[T]) -> None:
        self._database = database
        self._count = count
        self._latest: T | None = None
        self._asked = asyncio.Event()

    async def get(self) -> T:
        if self._latest is None or await self._database.read(self._count.is_quick):
            self._latest = await self._database.read(self._count.read)
        else:
            self._asked.set()
        return self._latest

    async def run(self) -> None:
        """Refreshes a slow count in the background, more often while somebody asks for it."""
        while True:
            began = time.monotonic()
            with contextlib.suppress(StoreUnavailable):
                if not await self._database.read(self._count.is_quick):
                    self._latest = await self._database.read_slowly(self._count.read)
            took = time.monotonic() - began
            self._asked.clear()
            await asyncio.sleep(max(took * _PAUSE_IF_ASKED, 1))
            await wait_for(self._asked, max(took * _PAUSE_IF_NOT, 10))


class CountCache:
    def __init__(self, database: Database) -> None:
        self.by_state = _CachedCount(database, counts.BY_STATE)
        self.by_queue = _CachedCount(database, counts.BY_QUEUE)
        self.backlogs = _CachedCount(database, counts.BACKLOGS)
        self.dead_groups = _CachedCount(database, counts.DEAD_GROUPS)

    async def run(self) -> None:
        cached = self.by_state, self.by_queue, self.backlogs, self.dead_groups
        await all_of(*(each.run() for each in cached))
