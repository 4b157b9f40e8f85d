"""Stores the workers' heartbeats, and notices when a worker goes silent."""

import asyncio
import contextlib
import logging
import time

from broker_sched.engine.notices import repeat_on_request
from broker_sched.engine.workers import record_heartbeats, requeue_jobs_of_lost_workers
from broker_sched.loops import first_of
from broker_sched.protocol.fleet import LOST_AFTER
from broker_sched.server.batch_consumer import Arrival, BatchConsumer
from broker_sched.server.services.broker_watch import BrokerWatch
from broker_sched.server.transactions import Transactions
from broker_sched.store.database import BadData, Database, StoreUnavailable
from broker_sched.store.queries import workers
from broker_sched.store.queries.notices import Subject

log = logging.getLogger("broker_sched.server")


class WorkerRegistry:
    def __init__(
        self,
        consumer: BatchConsumer,
        database: Database,
        transactions: Transactions,
        broker_watch: BrokerWatch,
    ) -> None:
        self._broker_watch = broker_watch
        self._consumer = consumer
        self._database = database
        self._transactions = transactions
        self._listening_since = time.monotonic()
        """Workers are not blamed for a silence that is the broker's or the database's."""

    async def run(self) -> None:
        await first_of(self._consumer.run(self._store), self._watch_for_lost_workers())

    async def flush(self) -> None:
        """Returns once the heartbeats that this server was given are stored."""
        await self._consumer.flush()

    async def _store(self, batch: list[Arrival]) -> None:
        beats = []
        for arrival in batch:
            with contextlib.suppress(ValueError, RecursionError):
                if b"\\u0000" not in arrival.body:  # PostgreSQL would refuse the whole batch.
                    beats.append((workers.read_heartbeat(arrival.body), arrival.at))
        try:
            await self._transactions.run(record_heartbeats, beats)
            await self._repeat_notices({beat.asks_for_notices for beat, _ in beats})
        except (StoreUnavailable, BadData):  # No retry: the next heartbeats are seconds away.
            self._listening_since = time.monotonic()
        self._consumer.acks.ack(arrival.tag for arrival in batch)

    async def _repeat_notices(self, asked_with: set[str | None]) -> None:
        markers = [marker for marker in asked_with if marker]
        after: Subject | None = ("", "")
        while markers and after is not None:
            after = await self._transactions.run(repeat_on_request, markers, after)

    async def _watch_for_lost_workers(self) -> None:
        while True:
            await asyncio.sleep(1)
            if self._broker_watch.problem is not None:
                self._listening_since = time.monotonic()
            elif time.monotonic() > self._listening_since + LOST_AFTER:
                with contextlib.suppress(StoreUnavailable):
                    await self._requeue_jobs_of_lost_workers()

    async def _requeue_jobs_of_lost_workers(self) -> None:
        if await self._database.read(workers.jobs_of_lost_workers, most=1):
            await self.flush()
            while count := await self._transactions.run(requeue_jobs_of_lost_workers):
                log.warning("jobs of lost workers that now show as queued: %d", count)
