"""What a server has only while it is connected to the broker."""

import asyncio
import contextlib
from collections.abc import Iterable

from broker_sched.amqp.connection import Channel, Connection
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.server.services.tracker import Tracker
from broker_sched.server.services.worker_registry import WorkerRegistry


class BrokerSession:
    def __init__(
        self, connection: Connection, tracker: Tracker, worker_registry: WorkerRegistry
    ) -> None:
        self.tracker = tracker
        self.worker_registry = worker_registry
        self._connection = connection
        self._channel: Channel | None = None
        self._asking = asyncio.Lock()

    async def depths(self, queues: Iterable[str]) -> dict[str, int]:
        """How many messages each queue holds. Left out are missing ones, and all after 1 s."""
        found: dict[str, int] = {}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1), self._asking:
                for queue in queues:
                    with contextlib.suppress(ConnectionLost):  # A missing queue closes the channel.
                        found[queue] = await self._depth(queue)
        return found

    async def _depth(self, queue: str) -> int:
        if self._channel is None or not self._channel.is_open:
            self._channel = await self._connection.channel()
        answer = await self._channel.call(self._channel.pika.queue_declare, queue, passive=True)
        return int(answer.message_count)
