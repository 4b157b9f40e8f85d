"""A client's connection: what a session needs from an AMQP library, and pika's way to do it."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from broker_sched.amqp.connection import Channel, Connection, set_if_pending
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.framing import FrameWriter
from broker_sched.amqp.publisher import Batch, PublishingSession
from broker_sched.amqp.reconnector import Closable
from broker_sched.amqp.topology import Declaration
from broker_sched.client.envelopes import DIRECT_REPLY
from broker_sched.protocol.message import Message


class Transport(Closable, Protocol):
    """Its methods raise `ConnectionLost`, whichever library is behind it."""

    @property
    def version(self) -> tuple[int, ...]: ...

    async def declare(self, declarations: list[Declaration]) -> None: ...

    async def publish(self, batch: Batch) -> None: ...

    async def ask(self, request: Message) -> bytes: ...

    async def is_blocked(self) -> bool: ...

    def abort(self) -> None: ...


class Answers:
    """The requests that wait on one reply channel."""

    def __init__(self) -> None:
        self._waiting: dict[object, asyncio.Future[bytes | ConnectionLost]] = {}

    async def expect(self, request: Message, send: Callable[[], object]) -> bytes:
        key = request.properties["correlation_id"]
        future: asyncio.Future[bytes | ConnectionLost] = asyncio.get_running_loop().create_future()
        self._waiting[key] = future
        try:
            if asyncio.iscoroutine(sending := send()):
                await sending
            answer = await future
        finally:
            del self._waiting[key]
        if isinstance(answer, ConnectionLost):
            raise answer
        return answer

    def give(self, correlation_id: object, body: bytes) -> None:
        if future := self._waiting.get(correlation_id):
            set_if_pending(future, body)

    def fail(self, lost: ConnectionLost) -> None:
        for future in self._waiting.values():
            set_if_pending(future, lost)


class PikaTransport(PublishingSession):
    @classmethod
    async def connect(cls, url: str) -> "PikaTransport":
        return await cls.open(url, "client", _declare_later)

    async def _start(self) -> None:
        await super()._start()
        self._replies: tuple[Channel, Answers] | None = None
        self._opening = asyncio.Lock()

    @property
    def version(self) -> tuple[int, ...]:
        return self.connection.version

    async def declare(self, declarations: list[Declaration]) -> None:
        await self.connection.declare_all(declarations)

    async def publish(self, batch: Batch) -> None:
        while self.connection.blocked and self.is_open:  # Or an alarm would fill our memory too.
            await asyncio.sleep(0.05)
        await super().publish(batch)

    async def ask(self, request: Message) -> bytes:
        channel, answers = await self._reply_channel()
        return await answers.expect(request, lambda: FrameWriter(channel.pika).send([request]))

    async def is_blocked(self) -> bool:
        return self.connection.blocked is not None

    def abort(self) -> None:
        self.channel.fail(ConnectionLost("the broker stopped answering"))
        self.connection.abort()

    async def _reply_channel(self) -> tuple[Channel, Answers]:
        """Not the publishing channel: a refused request must not void the pending confirms."""
        async with self._opening:
            if self._replies is None or not self._replies[0].is_open:
                channel, answers = await self.connection.channel(), Answers()
                channel.closed.add_done_callback(lambda closed: answers.fail(closed.result()))
                await channel.call(
                    *(channel.pika.basic_consume, DIRECT_REPLY),
                    lambda _, __, properties, body: answers.give(properties.correlation_id, body),
                    auto_ack=True,
                )
                self._replies = channel, answers
            self._replies[0].check_open()
            return self._replies


async def _declare_later(_: Connection) -> None:
    """The session declares, because an app's queues can grow while it is connected."""
