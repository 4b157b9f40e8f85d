"""A client's connection: what a session needs from an AMQP library, and that on pika."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from broker_sched.amqp.connection import Channel, Connection, set_if_pending
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.framing import FrameWriter
from broker_sched.amqp.publisher import PublishingSession, SentBatch
from broker_sched.amqp.reconnector import Closable
from broker_sched.amqp.sizes import Batch
from broker_sched.amqp.topology import Declaration
from broker_sched.protocol.headers import PARTS
from broker_sched.protocol.message import Message

DIRECT_REPLY = "amq.rabbitmq.reply-to"


class Transport(Closable, Protocol):
    """One connection. Its methods raise `ConnectionLost`, whichever library is behind it."""

    @property
    def version(self) -> tuple[int, ...]: ...

    async def declare(self, declarations: list[Declaration]) -> None: ...

    async def publish(self, batch: Batch) -> None:
        """Returns when the broker has acked or nacked every message, or raises `TooLarge`."""

    async def ask(self, request: Message) -> bytes:
        """Publishes a request, and returns the body of its reply."""

    async def is_blocked(self) -> bool:
        """Whether the broker blocks this connection, because of a memory or disk alarm."""

    def abort(self) -> None:
        """Gives the connection up without waiting for the broker."""


class PendingRequests:
    """The requests that wait on one reply channel."""

    def __init__(self) -> None:
        self._waiting: dict[object, asyncio.Future[bytes | ConnectionLost]] = {}
        self._parts: dict[object, dict[int, bytes]] = {}
        """What has come so far of the replies that are too large for one message."""

    async def send_and_wait(self, request: Message, send: Callable[[], object]) -> bytes:
        key = request.properties["correlation_id"]
        future: asyncio.Future[bytes | ConnectionLost] = asyncio.get_running_loop().create_future()
        self._waiting[key] = future
        try:
            if asyncio.iscoroutine(sending := send()):
                await sending
            answer = await future
        finally:
            del self._waiting[key]
            self._parts.pop(key, None)
        if isinstance(answer, ConnectionLost):
            raise answer
        return answer

    def receive(self, properties: Any, body: bytes) -> None:
        key = properties.correlation_id
        if (future := self._waiting.get(key)) is None:
            return
        number, count = (properties.headers or {}).get(PARTS, (1, 1))
        parts = self._parts.setdefault(key, {})
        parts[number] = body
        if len(parts) == count:
            set_if_pending(future, b"".join(parts[each] for each in sorted(parts)))

    def fail_all(self, lost: ConnectionLost) -> None:
        for future in self._waiting.values():
            set_if_pending(future, lost)


class PikaTransport(PublishingSession):
    is_spoiled = False
    """Whether the thread that it was lent to was interrupted."""

    @classmethod
    async def connect(cls, url: str) -> "PikaTransport":
        return await cls.open(url, "client", _declare_later)

    async def _start(self) -> None:
        await super()._start()
        self._replies: tuple[Channel, PendingRequests] | None = None
        self._opening = asyncio.Lock()

    @property
    def version(self) -> tuple[int, ...]:
        return self.connection.version

    async def declare(self, declarations: list[Declaration]) -> None:
        await self.connection.declare_all(declarations)

    async def publish(self, batch: Batch) -> None:
        # Writing to a blocked connection would only fill this process's memory.
        while self.connection.blocked and self.is_open:
            await asyncio.sleep(0.05)
        await super().publish(batch)

    async def ask(self, request: Message) -> bytes:
        channel, pending = await self._reply_channel()
        return await pending.send_and_wait(
            request, lambda: FrameWriter(channel.pika).send([request])
        )

    async def is_blocked(self) -> bool:
        return self.connection.blocked is not None

    @property
    def awaits_confirms(self) -> bool:
        return not self._confirming.is_idle

    def lend(self) -> bool:
        """Has the loop stop reading if it expects nothing, and returns whether it has."""
        is_idle = self.is_open and not self.awaits_confirms and not self.connection.blocked
        return is_idle and self.connection.pika.stop_reading()

    def publish_blocking(self, message: Message, seconds: float) -> SentBatch | None:
        """For the thread that the connection is lent to. Returns None if it has sent nothing."""
        return None if self.is_spoiled else self._confirming.publish_blocking(message, seconds)

    def take_back(self) -> None:
        if self.channel.closed.done():  # That may have been just before a job was sent.
            self._confirming.fail_pending(self.channel.closed)
        if self.is_spoiled:
            self.abort()
        else:
            self.connection.pika.resume_reading()

    async def _reply_channel(self) -> tuple[Channel, PendingRequests]:
        """Requests have their own channel, so that a refused one loses no pending confirms."""
        async with self._opening:
            if self._replies is None or not self._replies[0].is_open:
                channel = await self.connection.channel()
                pending = PendingRequests()
                channel.closed.add_done_callback(lambda closed: pending.fail_all(closed.result()))
                await channel.call(
                    channel.pika.basic_consume,
                    DIRECT_REPLY,
                    lambda _, __, properties, body: pending.receive(properties, body),
                    auto_ack=True,
                )
                self._replies = channel, pending
            self._replies[0].check_open()
            return self._replies


async def _declare_later(_: Connection) -> None:
    """Declares nothing. The session does, since an app can gain queues while it is connected."""
