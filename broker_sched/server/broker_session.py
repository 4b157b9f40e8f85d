"""What a server has only while it is connected to the broker."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, NamedTuple

from pika.spec import Basic

from broker_sched.amqp.connection import Channel, Connection
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.protocol.message import Message
from broker_sched.server.services.tracker import Tracker
from broker_sched.server.services.worker_registry import WorkerRegistry


class QueueCounts(NamedTuple):
    messages: int
    """Those that wait. Those that a consumer holds are not counted."""
    consumers: int


Browsed = tuple[Message, Callable[[], None]]
"""A message, and a function that removes it from its queue."""


class BrokerSession:
    def __init__(
        self, connection: Connection, tracker: Tracker, worker_registry: WorkerRegistry
    ) -> None:
        self.tracker = tracker
        self.worker_registry = worker_registry
        self.connected_at = time.time()
        self.is_marker_checked = False
        """Until then it is not known whether the broker was wiped."""
        self._connection = connection
        self._browsing = asyncio.Lock()
        self._channel: Channel | None = None
        self._asking = asyncio.Lock()

    async def depths(self, queues: Iterable[str]) -> dict[str, int]:
        """How many messages each queue holds. Left out are missing ones, and all after 1 s."""
        found = await self.inspect(queues, seconds=1)
        return {queue: counts.messages for queue, counts in found.items()}

    async def inspect(self, queues: Iterable[str], seconds: float) -> dict[str, QueueCounts]:
        """Left out are missing queues, and all that were not reached in time."""
        found: dict[str, QueueCounts] = {}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for queue in queues:
                    with contextlib.suppress(ConnectionLost):  # A missing queue closes the channel.
                        found[queue] = await self._counts(queue)
        return found

    @contextlib.asynccontextmanager
    async def browsing(self, queue: str) -> AsyncIterator[AsyncIterator[Browsed]]:
        """Goes through a queue's messages one by one. Those that are not removed stay in it."""
        async with self._browsing:
            channel = await self._connection.channel()
            try:
                yield _get_all(channel, queue)
                await channel.ready_count(queue)  # The broker has the removals after this.
            finally:
                if channel.is_open:
                    channel.pika.close()
                    await asyncio.wait([channel.closed], timeout=5)

    async def _counts(self, queue: str) -> QueueCounts:
        async with self._asking:
            if self._channel is None or not self._channel.is_open:
                self._channel = await self._connection.channel()
            answer = await self._channel.call(self._channel.pika.queue_declare, queue, passive=True)
        return QueueCounts(answer.message_count, answer.consumer_count)


async def _get_all(channel: Channel, queue: str) -> AsyncIterator[Browsed]:
    answers: asyncio.Queue[Any] = asyncio.Queue()
    channel.pika.add_callback(lambda _: answers.put_nowait(None), [Basic.GetEmpty], one_shot=False)
    channel.closed.add_done_callback(lambda _: answers.put_nowait(None))
    for _ in range(await channel.ready_count(queue)):
        channel.check_open()
        channel.pika.basic_get(queue, lambda _, *delivery: answers.put_nowait(delivery))
        if (delivery := await answers.get()) is None:
            return
        method, properties, body = delivery
        message = Message(method.exchange, method.routing_key, body, dict(vars(properties)))
        yield message, functools.partial(channel.pika.basic_ack, method.delivery_tag)
