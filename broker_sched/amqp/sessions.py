"""A pika connection with the one channel that its owner works on."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Self

from pika.spec import Basic

from broker_sched.amqp.connection import Channel, Connection, settle
from broker_sched.amqp.faults import Lost
from broker_sched.amqp.framing import Writer
from broker_sched.protocol.message import Message

Prepare = Callable[[Connection], Awaitable[None]]


class ChannelSession:
    def __init__(self, connection: Connection, channel: Channel) -> None:
        self.connection = connection
        self.channel = channel

    @classmethod
    async def open(cls, url: str, name: str, prepare: Prepare) -> Self:
        connection = await Connection.open(url, name)
        try:
            await prepare(connection)
            self = cls(connection, await connection.channel())
            await self._start()
        except BaseException:
            connection.abort()
            raise
        return self

    @property
    def is_open(self) -> bool:
        return self.channel.is_open

    async def close(self) -> None:
        await self.connection.close()

    async def _start(self) -> None:
        """For subclasses."""


class Batch:
    """Messages that are published together. Each leaves `unconfirmed` when the broker has it."""

    def __init__(self, messages: list[Message]) -> None:
        self.unconfirmed = dict(enumerate(messages))


class _Flight:
    """One try at publishing a batch."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.unanswered = len(batch.unconfirmed)
        self.answered: asyncio.Future[Lost | None] = asyncio.get_running_loop().create_future()


class PublishingSession(ChannelSession):
    """Pipelined publisher confirms."""

    async def _start(self) -> None:
        self._pending: dict[int, tuple[_Flight, int]] = {}
        self._writer = Writer(self.channel.pika)
        self._last_tag = 0
        self._answered_to = 0
        self.channel.pika.add_on_return_callback(self._on_return)
        self.channel.closed.add_done_callback(self._on_closed)
        await self.channel.call(self.channel.pika.confirm_delivery, self._on_confirm)

    async def publish(self, batch: Batch) -> None:
        """Returns when the broker has answered for every message, with a yes or a no."""
        self.channel.check_open()
        flight = _Flight(batch)
        self._writer.send(batch.unconfirmed.values())
        for index in batch.unconfirmed:
            self._last_tag += 1
            self._pending[self._last_tag] = flight, index
        if lost := await flight.answered:
            raise lost

    def _on_confirm(self, frame: Any) -> None:
        if self.channel.closed.done():
            return
        answer = frame.method
        last = answer.delivery_tag
        first = self._answered_to + 1 if answer.multiple else last
        if first == self._answered_to + 1:
            self._answered_to = last
        for tag in range(first, last + 1):
            if entry := self._pending.pop(tag, None):
                flight, index = entry
                unconfirmed = flight.batch.unconfirmed
                if isinstance(answer, Basic.Ack) or unconfirmed[index].best_effort:
                    del unconfirmed[index]
                flight.unanswered -= 1
                if not flight.unanswered:
                    settle(flight.answered, None)

    def _on_return(self, _: object, method: Any, *__: object) -> None:
        # The confirm that follows is a lie. Starting over declares the missing part again.
        self.channel.fail(Lost(f"no queue is bound to {method.exchange}"))

    def _on_closed(self, closed: asyncio.Future[Lost]) -> None:
        for flight, _ in self._pending.values():
            settle(flight.answered, closed.result())
        self._pending.clear()
