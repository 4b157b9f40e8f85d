"""Records copies, events and dead letters.

It commits whatever has arrived in one transaction, and only then acknowledges it.
"""

import logging
import time
from collections.abc import Awaitable, Callable

from broker_sched.amqp.connection import Channel
from broker_sched.amqp.topology import Names
from broker_sched.engine.record import Record, record
from broker_sched.loops import first_of
from broker_sched.server.batch_consumer import Arrival, BatchConsumer
from broker_sched.server.services import tracker_records
from broker_sched.server.transactions import Transactions
from broker_sched.store.database import BadData, until_available

log = logging.getLogger("broker_sched.server")

_Parse = Callable[[Arrival, Names], list[Record]]


class Tracker:
    def __init__(
        self,
        *,
        channel: Channel,
        dead_letter_channel: Channel,
        names: Names,
        transactions: Transactions,
        is_quorum: bool,
    ) -> None:
        self._reports = BatchConsumer(
            channel, names.tracker, is_quorum=is_quorum, lingering_exchange=names.jobs
        )
        self._dead_letters = BatchConsumer(dead_letter_channel, names.dead, is_quorum=is_quorum)
        self._names = names
        self._transactions = transactions
        self._oldest_uncommitted: float | None = None
        self.wait_for_peers: Callable[[], Awaitable[None]] | None = None
        """Where servers share the store: returns once the other trackers have flushed."""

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
        await self._reports.catch_up()
        await self._dead_letters.catch_up()
        if self.wait_for_peers is not None:
            await self.wait_for_peers()

    async def flush(self) -> None:
        """Returns once all that was delivered to this tracker is in the store."""
        await self._reports.flush()
        await self._dead_letters.flush()

    async def _commit_reports(self, batch: list[Arrival]) -> None:
        parsed = self._parse(self._reports, batch, tracker_records.from_copy_or_events)
        if first := next((records[0] for records in parsed.values() if records), None):
            self._oldest_uncommitted = tracker_records.time_of(first) or batch[0].at
        await self._commit(self._reports, parsed)
        self._oldest_uncommitted = None

    async def _commit_dead_letters(self, batch: list[Arrival]) -> None:
        # Their events go first, or a job would show as failed before its error is known.
        await self._reports.catch_up()
        parsed = self._parse(self._dead_letters, batch, tracker_records.from_dead_letter)
        await self._commit(self._dead_letters, parsed)

    def _parse(
        self, consumer: BatchConsumer, batch: list[Arrival], parse: _Parse
    ) -> dict[int, list[Record]]:
        """The records of each message by its delivery tag. An unreadable message is set aside."""
        parsed = {}
        for arrival in batch:
            try:
                parsed[arrival.tag] = parse(arrival, self._names)
            except Exception as error:
                cause = f"{type(error).__name__}: {str(error)[:200]}"
                self._set_aside(consumer, arrival.tag, cause)
        return parsed

    async def _commit(self, consumer: BatchConsumer, parsed: dict[int, list[Record]]) -> None:
        """Stores a batch at once. If that fails, it stores each record alone to find the cause."""
        whole_batch = [each for records in parsed.values() for each in records]
        if await self._try_to_store(whole_batch) is not None:
            for tag, records in list(parsed.items()):
                causes = [await self._try_to_store([each]) for each in records]
                if cause := next(filter(None, causes), None):
                    self._set_aside(consumer, tag, cause)
                    del parsed[tag]
        consumer.acks.ack(parsed)

    async def _try_to_store(self, records: list[Record]) -> str | None:
        """Returns None after the commit, or else why these records cannot be stored."""
        try:
            await until_available(lambda: self._transactions.run(record, records))
        except BadData as error:
            return f"the database refused it: {error}"
        except Exception as error:  # No message may stop the tracker.
            log.exception("recording failed")
            return type(error).__name__
        return None

    def _set_aside(self, consumer: BatchConsumer, tag: int, cause: str) -> None:
        log.error("a message cannot be recorded, and goes to %s (%s)", self._names.aside, cause)
        consumer.acks.reject(tag)
