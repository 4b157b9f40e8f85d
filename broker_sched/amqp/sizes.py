"""Keeps a message that is too large for the broker from harming others.

AMQP does not tell a client the broker's `max_message_size`. The broker closes the channel over a
larger message, and the confirms of the messages beside it are lost, so that they would be sent
twice. A message that is larger than any before it therefore goes first on a channel of its own.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable

from broker_sched.amqp.errors import PRECONDITION_FAILED, ConnectionLost
from broker_sched.protocol.message import ALWAYS_FITS, Message

_LIMIT = re.compile(r"message size \d+ is larger than (?:configured )?max size (\d+)")


class Batch:
    """Messages that are published together. Each leaves `unconfirmed` when the broker has it."""

    def __init__(self, messages: list[Message]) -> None:
        self.unconfirmed = dict(enumerate(messages))


Publish = Callable[[Batch], Awaitable[None]]


class TooLarge(Exception):
    """The broker will never take one message of a batch. The later ones are not sent yet."""

    def __init__(self, index: int, size: int, limit: int) -> None:
        super().__init__(f"{size:,} bytes, over the broker's max_message_size of {limit:,}")
        self.index = index
        self.limit = limit


def limit_in(lost: ConnectionLost) -> int | None:
    """The broker's limit, if it has closed a channel over the size of a message."""
    match = _LIMIT.search(str(lost)) if lost.code == PRECONDITION_FAILED else None
    return int(match[1]) if match else None


class SizeGuard:
    """What one connection has learnt of the broker's limit."""

    def __init__(self, publish: Publish, publish_apart: Publish) -> None:
        self._publish = publish
        self._publish_apart = publish_apart
        self._largest_taken = ALWAYS_FITS
        self._limit: int | None = None
        self._trying = asyncio.Lock()
        """One trial at a time, since each takes a channel."""

    async def publish(self, batch: Batch) -> None:
        """Publishes the batch in its order, or raises `TooLarge`."""
        if all(len(message.body) <= self._largest_taken for message in batch.unconfirmed.values()):
            await self._publish(batch)
            return
        fitting: list[int] = []
        for index, message in list(batch.unconfirmed.items()):
            if len(message.body) <= self._largest_taken:
                fitting.append(index)
                continue
            await _publish_part(self._publish, batch, fitting)
            fitting = []
            await self._publish_large(batch, index)
        await _publish_part(self._publish, batch, fitting)

    async def _publish_large(self, batch: Batch, index: int) -> None:
        size = len(batch.unconfirmed[index].body)
        async with self._trying:
            if self._limit is None and size > self._largest_taken:
                try:
                    await _publish_part(self._publish_apart, batch, [index])
                except ConnectionLost as lost:
                    if (limit := limit_in(lost)) is None:
                        raise
                    self._largest_taken = self._limit = limit
                else:
                    self._largest_taken = size
                    return
        if self._limit is not None and size > self._limit:
            raise TooLarge(index, size, self._limit)
        await _publish_part(self._publish, batch, [index])  # Another trial has shown that it fits.


async def _publish_part(publish: Publish, batch: Batch, indexes: list[int]) -> None:
    part = Batch([batch.unconfirmed[index] for index in indexes])
    try:
        if indexes:
            await publish(part)
    finally:
        for position, index in enumerate(indexes):
            if position not in part.unconfirmed:
                del batch.unconfirmed[index]
