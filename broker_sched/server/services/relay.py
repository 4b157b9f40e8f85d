"""Publishes the messages in the outbox, and removes them once the broker has confirmed."""

import asyncio
import collections
import contextlib
import secrets
import time

from broker_sched.amqp.publisher import Publisher
from broker_sched.loops import first_of, wait_for
from broker_sched.protocol.message import Message
from broker_sched.settings import MIB
from broker_sched.store.database import Database, StoreUnavailable, until_available
from broker_sched.store.queries import outbox

_MOST_LEASES = 8
_CLEAN_UP_AFTER = 0.2


class Relay:
    """A transaction hands its messages over in memory, already leased to this server.

    If older messages wait, or too many are unconfirmed, it leaves them in the table instead, and
    the relay reads that backlog in order.
    """

    def __init__(self, database: Database, publisher: Publisher) -> None:
        self._database = database
        self._publisher = publisher
        self._leased: collections.deque[tuple[str, list[Message]]] = collections.deque()
        self._sent: list[str] = []
        """The leases whose messages are confirmed, but still in the table."""
        self._has_backlog = True
        self._backlog_count = 0
        self._to_send = asyncio.Event()
        self._to_clean_up = asyncio.Event()
        self.has_room = asyncio.Event()
        """Set while there is no backlog."""

    def lease_for(self, messages: list[Message]) -> str | None:
        """Called inside the transaction: a lease for its messages, or None if they must wait."""
        if self._has_backlog or len(self._leased) >= _MOST_LEASES:
            return None
        fits = (
            0 < len(messages) <= outbox.MOST_MESSAGES
            and sum(len(m.body) for m in messages) < 2 * MIB
        )
        return secrets.token_hex(8) if fits else None

    def committed(self, messages: list[Message], lease: str | None) -> None:
        if lease is not None:
            self._leased.append((lease, messages))
            self._to_send.set()
        elif messages:
            self._note_backlog()

    async def run(self) -> None:
        if not self._database.is_shared:  # Any lease is from before this server's restart.
            await until_available(lambda: self._database.write(outbox.end_all_leases))
        await first_of(self._send(), self._clean_up())

    async def finish(self) -> None:
        """Updates the outbox after `run` was cancelled, so that a restart sends nothing twice."""
        with contextlib.suppress(StoreUnavailable):
            await self._database.write(outbox.remove, self._sent)
            await self._database.write(outbox.renew, [lease for lease, _ in self._leased], 0)

    async def until_idle(self) -> None:
        while self._leased or self._has_backlog:
            await asyncio.sleep(0.01)

    def _note_backlog(self) -> None:
        self._has_backlog = True
        self._backlog_count += 1
        self.has_room.clear()
        self._to_send.set()

    async def _send(self) -> None:
        while True:
            if self._leased:
                leased = list(self._leased)
                await self._publisher.send([m for _, messages in leased for m in messages])
                self._sent += [self._leased.popleft()[0] for _ in leased]
                self._to_clean_up.set()
            elif self._has_backlog:
                await self._lease_backlog()
            else:
                self.has_room.set()
                self._to_send.clear()
                await self._to_send.wait()

    async def _lease_backlog(self) -> None:
        lease, seen = secrets.token_hex(8), self._backlog_count
        if messages := await until_available(
            lambda: self._database.write(outbox.lease_oldest, lease)
        ):
            self._leased.append((lease, messages))
        elif seen == self._backlog_count:
            self._has_backlog = False

    async def _clean_up(self) -> None:
        """Removes what was sent, renews this server's leases, and takes over lapsed ones."""
        checked_at = time.monotonic()
        while True:
            if await wait_for(self._to_clean_up, 1):
                await asyncio.sleep(
                    _CLEAN_UP_AFTER
                )  # One commit for many, and none in a job's way.
            self._to_clean_up.clear()
            await until_available(self._remove_sent)
            if time.monotonic() > checked_at + 1:
                checked_at = time.monotonic()
                await until_available(self._check_leases)

    async def _remove_sent(self) -> None:
        if sent := list(self._sent):
            await self._database.write(outbox.remove, sent)
            del self._sent[: len(sent)]

    async def _check_leases(self) -> None:
        if leases := [lease for lease, _ in self._leased]:
            await self._database.write(outbox.renew, leases, outbox.LEASE_SECONDS)
        elif not self._sent and await self._database.read(outbox.has_unleased):
            self._note_backlog()
