"""Commits whatever has arrived in one transaction, and then acknowledges it."""

import logging
import time
from collections.abc import Awaitable, Callable

from broker_sched.amqp.connection import Channel
from broker_sched.amqp.topology import Names
from broker_sched.engine.record import Record, record
from broker_sched.loops import first_of
from broker_sched.server.batch_consumer import Arrival, BatchConsumer
from broker_sched.server.patience import patiently
from broker_sched.server.services import tracker_records
from broker_sched.server.transactions import Transactions
from broker_sched.store.database import BadData

log = logging.getLogger("broker_sched.server")

Read = Callable[[Arrival, Names], list[Record]]


class Tracker:
    def __init__(
        self,
        channels: tuple[Channel, Channel],
        names: Names,
        transactions: Transactions,
    ) -> None:
        self._news = BatchConsumer(channels[0], names.tracker, can_wait=names.jobs)
        self._dead = BatchConsumer(channels[1], names.dead)
        self._names = names
        self._transactions = transactions
        self._oldest: float | None = None
        self.others_caught_up: Callable[[], Awaitable[None]] | None = None

    @property
    def lag(self) -> float:
        """The age of the oldest news that is not committed."""
        return 0 if self._oldest is None else max(time.time() - self._oldest, 0)

    async def run(self) -> None:
        await first_of(self._news.run(self._commit_news), self._dead.run(self._commit_dead))

    async def caught_up(self) -> None:
        """Returns once all that the broker had confirmed before this call is in the store."""
        await self._news.caught_up()
        await self._dead.caught_up()
        if self.others_caught_up is not None:
            await self.others_caught_up()

    async def settled(self) -> None:
        """Returns once what this tracker was given is in the store."""
        await self._news.settled()
        await self._dead.settled()

    async def _commit_news(self, batch: list[Arrival]) -> None:
        await self._commit(self._news, batch, tracker_records.from_copy_or_events)
        self._oldest = None

    async def _commit_dead(self, batch: list[Arrival]) -> None:
        # Their events go first, or a job would show as failed before its error is known.
        await self._news.caught_up()
        await self._commit(self._dead, batch, tracker_records.from_dead_letter)

    async def _commit(self, feed: BatchConsumer, batch: list[Arrival], read: Read) -> None:
        readable: dict[int, list[Record]] = {}
        for arrival in batch:
            try:
                readable[arrival.tag] = read(arrival, self._names)
            except Exception as error:
                self._set_aside(feed, arrival.tag, f"{type(error).__name__}: {str(error)[:200]}")
        together = [r for found in readable.values() for r in found]
        if together and feed is self._news:
            self._oldest = tracker_records.time_of(together[0]) or batch[0].at
        if await self._store(together):
            for tag, found in list(readable.items()):
                if faults := [fault for r in found if (fault := await self._store([r]))]:
                    self._set_aside(feed, tag, faults[0])
                    del readable[tag]
        feed.acks.ack(readable)

    async def _store(self, found: list[Record]) -> str | None:
        """What the database has against this data, if anything."""
        try:
            await patiently(lambda: self._transactions.run(record, found))
        except BadData as error:
            return f"the database refused it: {error}"
        except Exception as error:  # No message may stop the tracker.
            log.exception("recording failed")
            return type(error).__name__
        return None

    def _set_aside(self, feed: BatchConsumer, tag: int, cause: str) -> None:
        log.error("a message cannot be recorded, and goes to %s (%s)", self._names.aside, cause)
        feed.acks.reject(tag)
