"""Publishes the outbox."""

import asyncio
import collections
import contextlib
import secrets
import time

from broker_sched.amqp.publisher import Publisher
from broker_sched.loops import first_of, wait_for
from broker_sched.protocol.message import Message
from broker_sched.server.patience import patiently
from broker_sched.settings import MIB
from broker_sched.store.database import Database, StoreUnavailable
from broker_sched.store.queries import outbox

_MOST_IN_HAND = 8
_TIDY_AFTER = 0.2


class Relay:
    """What a transaction released comes straight here, already leased, unless others wait."""

    def __init__(self, database: Database, publisher: Publisher) -> None:
        self._database = database
        self._publisher = publisher
        self._in_hand: collections.deque[tuple[str, list[Message]]] = collections.deque()
        self._sent: list[str] = []
        self._has_backlog = True
        self._backlogs = 0
        self._to_send = asyncio.Event()
        self._to_tidy = asyncio.Event()
        self.has_room = asyncio.Event()

    def lease_for(self, messages: list[Message]) -> str | None:
        """Called inside the transaction. With no lease, the messages wait in the store."""
        if self._has_backlog or len(self._in_hand) >= _MOST_IN_HAND:
            return None
        fits = (
            0 < len(messages) <= outbox.MOST_MESSAGES
            and sum(len(m.body) for m in messages) < 2 * MIB
        )
        return secrets.token_hex(8) if fits else None

    def committed(self, messages: list[Message], lease: str | None) -> None:
        if lease is not None:
            self._in_hand.append((lease, messages))
            self._to_send.set()
        elif messages:
            self._note_backlog()

    async def run(self) -> None:
        if not self._database.is_shared:  # Any lease is that of this server's last life.
            await patiently(lambda: self._database.write(outbox.free_all))
        await first_of(self._send(), self._tidy())

    async def finish(self) -> None:
        """After `run` was cancelled. Without this, a clean restart would send some twice."""
        with contextlib.suppress(StoreUnavailable):
            await self._database.write(outbox.remove, self._sent)
            await self._database.write(outbox.renew, [lease for lease, _ in self._in_hand], 0)

    async def until_idle(self) -> None:
        while self._in_hand or self._has_backlog:
            await asyncio.sleep(0.01)

    def _note_backlog(self) -> None:
        self._has_backlog = True
        self._backlogs += 1
        self.has_room.clear()
        self._to_send.set()

    async def _send(self) -> None:
        while True:
            if self._in_hand:
                leased = list(self._in_hand)
                await self._publisher.send([m for _, messages in leased for m in messages])
                self._sent += [self._in_hand.popleft()[0] for _ in leased]
                self._to_tidy.set()
            elif self._has_backlog:
                await self._lease_backlog()
            else:
                self.has_room.set()
                self._to_send.clear()
                await self._to_send.wait()

    async def _lease_backlog(self) -> None:
        lease, seen = secrets.token_hex(8), self._backlogs
        if messages := await patiently(lambda: self._database.write(outbox.lease_oldest, lease)):
            self._in_hand.append((lease, messages))
        elif seen == self._backlogs:
            self._has_backlog = False

    async def _tidy(self) -> None:
        """Removes what was sent, renews the leases in hand, and adopts lapsed ones."""
        checked_at = time.monotonic()
        while True:
            if await wait_for(self._to_tidy, 1):
                await asyncio.sleep(_TIDY_AFTER)  # One commit for many, and none in a job's way.
            self._to_tidy.clear()
            await patiently(self._remove_sent)
            if time.monotonic() > checked_at + 1:
                checked_at = time.monotonic()
                await patiently(self._check_leases)

    async def _remove_sent(self) -> None:
        if sent := list(self._sent):
            await self._database.write(outbox.remove, sent)
            del self._sent[: len(sent)]

    async def _check_leases(self) -> None:
        if leases := [lease for lease, _ in self._in_hand]:
            await self._database.write(outbox.renew, leases, outbox.LEASE_SECONDS)
        elif not self._sent and await self._database.read(outbox.has_free):
            self._note_backlog()
