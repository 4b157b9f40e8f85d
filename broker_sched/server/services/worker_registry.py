"""Stores the workers' heartbeats, and notices when they stop."""

import asyncio
import contextlib
import logging
import time

from broker_sched.amqp.connection import Channel
from broker_sched.loops import first_of
from broker_sched.protocol.fleet import LOST_AFTER
from broker_sched.server.batch_consumer import Arrival, BatchConsumer
from broker_sched.store.database import BadData, Database, StoreUnavailable
from broker_sched.store.queries import workers

log = logging.getLogger("broker_sched.server")


class WorkerRegistry:
    def __init__(self, channel: Channel, queue: str, database: Database) -> None:
        self.feed = BatchConsumer(channel, queue)
        self._database = database
        self._deaf_at = time.monotonic()
        """Workers are not blamed for a silence that is the broker's or the database's."""

    async def run(self) -> None:
        await first_of(self.feed.run(self._store), self._look_for_orphans())

    async def _store(self, batch: list[Arrival]) -> None:
        beats = []
        for arrival in batch:
            with contextlib.suppress(ValueError, RecursionError):
                if b"\\u0000" not in arrival.body:  # PostgreSQL would refuse the whole batch.
                    beats.append((workers.read_heartbeat(arrival.body), arrival.at))
        try:
            await self._database.write(workers.save, beats)
        except (StoreUnavailable, BadData):  # The next ones are seconds away.
            self._deaf_at = time.monotonic()
        self.feed.acks.ack(arrival.tag for arrival in batch)

    async def _look_for_orphans(self) -> None:
        while True:
            await asyncio.sleep(1)
            with contextlib.suppress(StoreUnavailable):
                has_listened = time.monotonic() > self._deaf_at + LOST_AFTER
                if has_listened and await self._database.read(workers.has_orphans):
                    await self.feed.settled()
                    if count := await self._database.write(workers.requeue_orphans):
                        log.warning("jobs of lost workers that now show as queued: %d", count)
