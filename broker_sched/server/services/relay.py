"""Publishes the messages in the outbox, and removes them once the broker has confirmed."""

import asyncio
import collections
import contextlib
import logging
import secrets
import time
from dataclasses import dataclass

from broker_sched.amqp.publisher import MessageRefused, Publisher
from broker_sched.loops import first_of, wait_for
from broker_sched.protocol.message import Message, destination
from broker_sched.server.health import RELAY, Health
from broker_sched.store.database import Database, StoreUnavailable, until_available
from broker_sched.store.queries import outbox, set_aside

log = logging.getLogger("broker_sched.server")

_MOST_LEASES = 8
_MOST_LEASED_MESSAGES = 3000
_MOST_LEASED_BYTES = 6 * outbox.MOST_BYTES
_CLEAN_UP_AFTER = 0.2
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_GRACE_FOR_PEERS = 3
"""After the database has held this server up, its peers get this long to renew their leases."""


@dataclass
class _Refusing:
    """A destination that has refused messages, and how the relay will try it next."""

    retry_at: float = 0
    pause: float = _SHORTEST_PAUSE
    batch_size: int = 1


class Relay:
    """A transaction hands its messages over in memory, already leased to this server.

    If older messages wait, or too many are unconfirmed, it leaves them in the table instead, and
    the relay reads that backlog in order. Once a queue refuses a message, all for that queue wait
    apart until it takes them again.
    """

    def __init__(self, database: Database, publisher: Publisher, health: Health) -> None:
        self._database = database
        self._publisher = publisher
        self._health = health
        self._leased: collections.deque[tuple[str, list[Message]]] = collections.deque()
        self._leased_bytes = 0
        self._retry_lease: str | None = None
        self._sent: list[str] = []
        """The leases whose messages are confirmed, but still in the table."""
        self._backlog_count = 0
        self._backlog_taken = -1
        """The count up to which the backlog has been leased."""
        self._refusing: dict[str, _Refusing] = {}
        self._held_up_until = self._writable_until = 0.0
        self._to_send = asyncio.Event()
        self._to_clean_up = asyncio.Event()
        self.has_caught_up = asyncio.Event()
        """Set each time that the relay has taken the whole backlog, until there is a new one."""
        self.has_room = asyncio.Event()
        """Set while it has caught up, and little is unconfirmed."""

    @property
    def _has_backlog(self) -> bool:
        return self._backlog_taken < self._backlog_count

    def lease_for(self, messages: list[Message]) -> str | None:
        """Called inside the transaction: a lease for its messages, or None if they must wait."""
        if self._has_backlog or len(self._leased) >= _MOST_LEASES or not messages:
            return None
        size = self._leased_bytes + _size(messages)
        fits = len(messages) <= _MOST_LEASED_MESSAGES and size <= _MOST_LEASED_BYTES
        return secrets.token_hex(8) if fits else None

    def committed(self, messages: list[Message], lease: str | None) -> None:
        if lease is not None:
            self._add_lease(lease, messages)
        elif messages:
            self._note_backlog()

    async def run(self) -> None:
        if not self._database.is_shared:  # Any lease is from before this server's restart.
            await until_available(lambda: self._database.write(outbox.end_leases_after, 0))
        await until_available(self._look_at_the_table)
        await first_of(self._send(), self._clean_up())

    async def finish(self) -> None:
        """Updates the outbox after `run` was cancelled, so that a restart sends nothing twice."""
        with contextlib.suppress(StoreUnavailable):
            await self._database.write(outbox.remove, self._sent)
            await self._database.write(outbox.give_up, self._unconfirmed_leases())

    async def until_idle(self) -> None:
        while self._leased or self._has_backlog:
            await asyncio.sleep(0.01)

    async def until_relayed(self) -> None:
        """Returns once the broker has answered for all that this server has committed so far."""
        count = self._backlog_count  # Under steady traffic there is always a later backlog.
        while self._backlog_taken < count:
            await asyncio.sleep(0.01)
        waited_for = {lease for lease, _ in self._leased}
        while any(lease in waited_for for lease, _ in self._leased):
            await asyncio.sleep(0.01)

    # Sending

    def _add_lease(self, lease: str, messages: list[Message]) -> None:
        self._leased.append((lease, messages))
        self._leased_bytes += _size(messages)
        if self._has_much_unconfirmed():
            self.has_room.clear()
        self._to_send.set()

    def _has_much_unconfirmed(self) -> bool:
        return self._leased_bytes > outbox.MOST_BYTES or len(self._leased) >= _MOST_LEASES // 2

    def _note_backlog(self) -> None:
        self._backlog_count += 1
        self.has_caught_up.clear()
        self.has_room.clear()
        self._to_send.set()

    async def _send(self) -> None:
        while True:
            self._to_send.clear()
            with self._health.working(RELAY, self._explain):
                if self._leased:
                    await self._publish_leased()
                elif self._has_backlog:
                    await self._lease_backlog()
                await self._retry_one_destination()
            if self.has_caught_up.is_set() and not self._has_much_unconfirmed():
                self.has_room.set()
            if not self._leased and not self._has_backlog:
                retry_times = [each.retry_at - time.monotonic() for each in self._refusing.values()]
                await wait_for(self._to_send, min(retry_times, default=None))

    async def _publish_leased(self) -> None:
        leases = [lease for lease, _ in self._leased]
        messages = [message for _, its_messages in self._leased for message in its_messages]
        # Later messages queue up behind the refused ones, so that the order is kept.
        behind = [m for m in messages if self._refusing and destination(m) in self._refusing]
        to_offer = (
            [m for m in messages if destination(m) not in self._refusing] if behind else messages
        )
        if refused := behind + await self._offer(to_offer):
            await until_available(
                lambda: self._database.write(outbox.keep_refused, leases, refused)
            )
            for name in {destination(message) for message in refused} - self._refusing.keys():
                log.warning("%r refuses messages, so they wait; is it full?", name)
                self._refusing[name] = _Refusing(time.monotonic() + _SHORTEST_PAUSE)
        else:
            self._sent += leases
            self._to_clean_up.set()
        for _ in leases:
            self._leased.popleft()
        self._leased_bytes -= _size(messages)

    async def _offer(self, messages: list[Message]) -> list[Message]:
        """Publishes once, and returns what a queue refused. What can never be sent is set aside."""
        try:
            return await self._publisher.offer(messages)
        except MessageRefused as error:
            cause, unconfirmed = str(error), error.unconfirmed
        if len(unconfirmed) > 1:  # Only singly can the cause be found with no further duplicate.
            return [refused for each in unconfirmed for refused in await self._offer([each])]
        (message,) = unconfirmed
        log.error(
            "a message for %r cannot be sent, and is set aside: %s", destination(message), cause
        )
        await until_available(
            lambda: self._database.write(set_aside.add_message, set_aside.UNSENT, message, cause)
        )
        return []

    async def _lease_backlog(self) -> None:
        lease, seen = secrets.token_hex(8), self._backlog_count
        if messages := list((await self._lease(lease)).values()):
            self._add_lease(lease, messages)
        # Under steady traffic the table is never empty, so a batch that is not full must do.
        if len(messages) < outbox.MOST_MESSAGES and _size(messages) <= outbox.MOST_BYTES:
            self._backlog_taken = seen
            self.has_caught_up.set()

    async def _retry_one_destination(self) -> None:
        """Offers the oldest refused messages again, in batches that grow while they are taken."""
        due = min(self._refusing.items(), key=lambda item: item[1].retry_at, default=None)
        if due is None or due[1].retry_at > time.monotonic():
            return
        name, state = due
        lease = self._retry_lease = secrets.token_hex(8)
        if messages := await self._lease(lease, refused_by=name, most=state.batch_size):
            refused = set(map(id, await self._offer(list(messages.values()))))
            kept = [seq for seq, message in messages.items() if id(message) in refused]
            await until_available(lambda: self._database.write(outbox.remove_except, lease, kept))
            taken = len(messages) - len(kept)
            state.batch_size = min(max(2 * taken, 1), outbox.MOST_MESSAGES)
            state.pause = _SHORTEST_PAUSE if taken else min(2 * state.pause, _LONGEST_PAUSE)
            state.retry_at = time.monotonic() + (state.pause if kept else 0)
        else:
            del self._refusing[name]
        self._retry_lease = None

    async def _lease(
        self, lease: str, refused_by: str | None = None, most: int = outbox.MOST_MESSAGES
    ) -> dict[int, Message]:
        return await until_available(
            lambda: self._database.write(
                outbox.lease_oldest,
                lease,
                lapsed_before=self._lapsed_before(),
                refused_by=refused_by,
                most=most,
            )
        )

    def _explain(self) -> str:
        return self._publisher.problem or self._database.explain_delay()

    # Leases

    async def _clean_up(self) -> None:
        """Removes what was sent, renews this server's leases, and takes over lapsed ones."""
        checked_at = time.monotonic()
        while True:
            if await wait_for(self._to_clean_up, 1):
                await asyncio.sleep(_CLEAN_UP_AFTER)  # One commit for many, not in a job's way.
            self._to_clean_up.clear()
            await until_available(self._remove_sent)
            if time.monotonic() > checked_at + 1:
                checked_at = time.monotonic()
                await until_available(self._look_at_the_table)

    async def _remove_sent(self) -> None:
        if sent := list(self._sent):
            await self._database.write(outbox.remove, sent)
            del self._sent[: len(sent)]

    async def _look_at_the_table(self) -> None:
        began = time.monotonic()
        try:  # Even with no lease: it shows whether a peer could have renewed its own.
            await self._database.write(outbox.renew, self._unconfirmed_leases() + self._sent)
        finally:
            if self._database.failure or time.monotonic() > began + _GRACE_FOR_PEERS:
                self._held_up_until = time.monotonic() + _GRACE_FOR_PEERS
        self._writable_until = time.monotonic() + _GRACE_FOR_PEERS
        if await self._database.read(outbox.has_unleased, self._lapsed_before()):
            self._note_backlog()
        for name in await self._database.read(outbox.refusing_destinations):
            if name not in self._refusing:
                self._refusing[name] = _Refusing()
                self._to_send.set()

    def _unconfirmed_leases(self) -> list[str]:
        return [lease for lease, _ in self._leased] + list(filter(None, [self._retry_lease]))

    def _lapsed_before(self) -> float:
        """A lease that ended by this time may be taken over. It is zero unless writes have just
        been going through, since the lease's holder may only have been kept from renewing it.
        """
        is_recent = (
            time.monotonic() < self._writable_until and time.monotonic() > self._held_up_until
        )
        return time.time() if is_recent else 0


def _size(messages: list[Message]) -> int:
    return sum(len(message.body) for message in messages)
