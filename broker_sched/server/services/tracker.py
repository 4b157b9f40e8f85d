"""Records copies, events and dead letters.

It commits whatever has arrived in short transactions, and only then acknowledges it.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence

from broker_sched.amqp.connection import Channel
from broker_sched.amqp.topology import Names
from broker_sched.engine.record import Record, record
from broker_sched.loops import first_of
from broker_sched.server.batch_consumer import Arrival, BatchConsumer
from broker_sched.server.health import TRACKER
from broker_sched.server.services import tracker_records
from broker_sched.server.services.peers import Peers
from broker_sched.server.transactions import Transactions
from broker_sched.store.database import Database, until_available
from broker_sched.store.queries import set_aside
from broker_sched.store.rows import PendingJob

log = logging.getLogger("broker_sched.server")

_Parse = Callable[[Arrival, Names], list[Record]]
_Tagged = tuple[int, Record]
"""A record, after the delivery tag of its message."""

_MOST_WEIGHT = 2500
_WEIGHT_OF_ADMISSION = 5


class Tracker:
    def __init__(
        self,
        *,
        channel: Channel,
        dead_letter_channel: Channel,
        names: Names,
        database: Database,
        transactions: Transactions,
        is_quorum: bool,
        max_unacked: int,
    ) -> None:
        self._reports = BatchConsumer(
            channel,
            names.tracker,
            is_quorum=is_quorum,
            max_unacked=max_unacked * 7 // 8,
            lingering_exchange=names.jobs,
        )
        self._dead_letters = BatchConsumer(
            dead_letter_channel, names.dead, is_quorum=is_quorum, max_unacked=max_unacked // 8
        )
        self._names = names
        self._database = database
        self._transactions = transactions
        self._oldest_uncommitted: float | None = None
        self.peers: Peers | None = None
        """Set where servers share the store."""

    @property
    def lag(self) -> float:
        """The age in seconds of the oldest copy or event that is not committed."""
        oldest = self._oldest_uncommitted
        return 0 if oldest is None else max(time.time() - oldest, 0)

    async def run(self) -> None:
        await first_of(
            self._reports.run(self._commit_reports),
            self._dead_letters.run(self._commit_dead_letters),
        )

    async def catch_up(self) -> None:
        """Returns once all that the broker had confirmed before this call is in the store."""
        while True:
            others = await self.peers.count_others() if self.peers else 0
            await self._reports.catch_up()
            await self._dead_letters.catch_up()
            # What a server held when it went away is back in the queues.
            if self.peers is None or await self.peers.flush_others() >= others:
                return

    async def flush(self) -> None:
        """Returns once all that was delivered to this tracker is in the store."""
        await self._reports.flush()
        await self._dead_letters.flush()

    async def _commit_reports(self, batch: list[Arrival]) -> None:
        records, causes = self._parse(batch, tracker_records.from_copy_or_events)
        if records:
            self._oldest_uncommitted = tracker_records.time_of(records[0][1]) or batch[0].at
        await self._commit(self._reports, batch, records, causes)
        self._oldest_uncommitted = None

    async def _commit_dead_letters(self, batch: list[Arrival]) -> None:
        # Their events go first, or a job would show as failed before its error is known.
        await self._reports.catch_up()
        records, causes = self._parse(batch, tracker_records.from_dead_letter)
        await self._commit(self._dead_letters, batch, records, causes)

    def _parse(self, batch: list[Arrival], parse: _Parse) -> tuple[list[_Tagged], dict[int, str]]:
        """The records of a batch, and by delivery tag why a message could not be read."""
        records, causes = [], {}
        for arrival in batch:
            try:
                records += [(arrival.tag, each) for each in parse(arrival, self._names)]
            except Exception as error:
                causes[arrival.tag] = tracker_records.describe(error)
        return records, causes

    async def _commit(
        self,
        consumer: BatchConsumer,
        batch: list[Arrival],
        records: list[_Tagged],
        causes: dict[int, str],
    ) -> None:
        for part in _parts(records):
            causes |= await self._store(part)
        for arrival in batch if causes else ():
            if arrival.tag in causes:
                await self._set_aside(consumer, arrival, causes[arrival.tag])
        consumer.acks.ack([arrival.tag for arrival in batch if arrival.tag not in causes])

    async def _store(self, part: Sequence[_Tagged]) -> dict[int, str]:
        """Stores records at once. If that fails, it finds by halving those that cause it."""
        try:
            await self._transactions.run_until_done(TRACKER, record, [each for _, each in part])
        except Exception as error:  # No message may stop the tracker.
            if len(part) == 1:
                return {part[0][0]: tracker_records.describe(error)}
        else:
            return {}
        middle = len(part) // 2
        return await self._store(part[:middle]) | await self._store(part[middle:])

    async def _set_aside(self, consumer: BatchConsumer, arrival: Arrival, cause: str) -> None:
        log.error("a message cannot be recorded, and goes to %s (%s)", self._names.aside, cause)
        message = tracker_records.as_message(arrival, consumer.queue)
        try:
            await until_available(
                lambda: self._database.write(
                    set_aside.add_message, set_aside.RECEIVED, message, cause
                )
            )
        except Exception:  # The queue keeps it all the same.
            log.exception("its cause could not be stored")
        consumer.acks.reject(arrival.tag)


def _parts(records: list[_Tagged]) -> Iterator[list[_Tagged]]:
    """Splits a batch, so that no transaction keeps the clock waiting for long."""
    start = weight = 0
    for index, (_, each) in enumerate(records):
        weight += _WEIGHT_OF_ADMISSION if type(each) is PendingJob else 1
        if weight >= _MOST_WEIGHT or index == len(records) - 1:
            yield records[start : index + 1]
            start, weight = index + 1, 0
