"""Counts the ends of attempts by task.

The counts gather in memory, so that recording a job needs no further statement. A crash loses the
last few seconds of them.
"""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import Iterable

from broker_sched.model.task_figures import HOUR, MINUTE, RUN_TIME, WAIT_TIME, Tally, bucket_of
from broker_sched.protocol.events import Event
from broker_sched.store.database import BadData, Database, StoreUnavailable
from broker_sched.store.queries import task_stats

_PAUSE = 5

_Kind = tuple[str, str, int, int, int | None]
"""An attempt's state, task, minute, and the buckets of its run time and its wait."""


class TaskCounter:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._counts: dict[_Kind, int] = collections.defaultdict(int)
        self._flushing: asyncio.Task[None] | None = None

    def observe(self, ends: Iterable[Event], now: float) -> None:
        """It leaves out what never started, or a publisher could invent any number of tasks."""
        counts = self._counts
        for event in ends:
            task, started_at, finished_at = event.task, event.started_at, event.finished_at
            if task and started_at is not None and finished_at is not None:
                at = int(min(finished_at, now)) // MINUTE * MINUTE
                waited = None if event.waited is None else bucket_of(event.waited)
                counts[event.state, task, at, bucket_of(finished_at - started_at), waited] += 1

    def flush_soon(self) -> asyncio.Task[None]:
        """Begins to store the counts, unless that is under way."""
        if self._flushing is None or self._flushing.done():
            self._flushing = asyncio.create_task(self._flush())
        return self._flushing

    async def _flush(self) -> None:
        """If the database is away, the counts are kept for the next time."""
        counts, self._counts = self._counts, collections.defaultdict(int)
        tallies: collections.Counter[Tally] = collections.Counter()
        for (state, task, at, ran, waited), count in counts.items():
            buckets = {str(state): 0, RUN_TIME: ran, WAIT_TIME: waited}
            for span, (measure, bucket) in itertools.product((MINUTE, HOUR), buckets.items()):
                if bucket is not None:
                    tallies[Tally(span, measure, task, at // span * span, bucket)] += count
        try:
            if tallies:
                with contextlib.suppress(BadData):
                    await self._database.write(task_stats.add, tallies)
        except StoreUnavailable:
            for key, count in counts.items():
                self._counts[key] += count

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_PAUSE)
            await asyncio.wait([self.flush_soon()])
