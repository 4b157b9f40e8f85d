"""Reads one of the server's queues, in batches that grow with the load."""

import asyncio
import collections
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
import pika

from broker_sched.amqp.acks import Acks
from broker_sched.amqp.connection import Channel
from broker_sched.loops import first_of, wait_for
from broker_sched.protocol.events import CAN_WAIT
from broker_sched.settings import MIB

_PREFETCH = 4096
# A commit for each copy would take more processor time than its submit does.
_LINGER = 0.05
_POLL_SECONDS = 0.01
_BATCH_BYTES = 2 * MIB
_MOST_HELD_BYTES = 8 * MIB


class Arrival(msgspec.Struct, gc=False):
    """A message that the server has received and not yet acknowledged."""

    tag: int
    exchange: str
    routing_key: str | bytes
    properties: pika.BasicProperties
    body: bytes
    at: float


Handler = Callable[[list[Arrival]], Awaitable[None]]
"""Deals with a batch, and acknowledges or rejects each of its messages."""


class BatchConsumer:
    """A batch is whatever arrived while the last one was handled.

    Finished steps and messages from `lingering_exchange` do not start a batch at once. They wait up
    to 50 ms for more, or until somebody needs them.
    """

    def __init__(
        self,
        channel: Channel,
        queue: str,
        *,
        is_quorum: bool,
        max_unacked: int = 2 * _PREFETCH + 1,
        lingering_exchange: str | None = None,
    ) -> None:
        self.acks: Acks[None] = Acks(channel)
        self._channel = channel
        self.queue = queue
        self._is_quorum = is_quorum
        # Half, since a new consumer's prefetch comes on top of what the last one has brought.
        self._prefetch = min(_PREFETCH, (max_unacked - 1) // 2)
        self._lingering_exchange = lingering_exchange
        self._inbox: collections.deque[Arrival] = collections.deque()
        self._received = 0
        self._handled = 0
        self._held_bytes = 0
        self._arrived = asyncio.Event()
        self._is_urgent = asyncio.Event()
        self._is_full = asyncio.Event()
        self._progress = asyncio.Condition()

    async def run(self, handle: Handler) -> None:
        await first_of(self._consume(), self._handle_batches(handle), self._channel.until_lost())

    async def catch_up(self) -> None:
        """Returns once all that was in the queue before this call is handled."""
        if self._is_quorum:
            # Later messages overtake earlier ones by priority, so only an empty queue is proof.
            while await self._channel.ready_count(self.queue):
                self._is_urgent.set()
                await asyncio.sleep(_POLL_SECONDS)
            await self.flush()
            return
        goal = math.inf
        while self._handled < goal:
            # This may count a message twice, or one that then expires: so count again when idle.
            ready = await self._channel.ready_count(self.queue)
            goal = min(goal, self._received + ready)
            self._is_urgent.set()
            async with self._progress:
                while self._handled < min(goal, self._received):
                    await self._progress.wait()

    async def flush(self) -> None:
        """Returns once all that the broker has sent to this consumer is handled."""
        await self._channel.ready_count(self.queue)  # What is on its way here arrives first.
        goal = self._received
        self._is_urgent.set()
        async with self._progress:
            await self._progress.wait_for(lambda: self._handled >= goal)

    async def _consume(self) -> None:
        """Cancels the consumer while too many bytes are held, since a prefetch counts messages."""
        if self._is_quorum:
            # When a node dies, a quorum queue forgets a channel that has no active consumer, and
            # strands what that channel holds. So one small consumer is never cancelled.
            await self._channel.consume(self.queue, self._on_message, 1)
        while True:
            self._is_full.clear()
            consumer = await self._channel.consume(self.queue, self._on_message, self._prefetch)
            await self._is_full.wait()
            await self._channel.call(self._channel.pika.basic_cancel, consumer)
            async with self._progress:
                await self._progress.wait_for(self._has_room)

    def _has_room(self) -> bool:
        return self._held_bytes < _BATCH_BYTES and len(self.acks.unsettled) <= self._prefetch

    def _on_message(
        self, _: object, method: Any, properties: pika.BasicProperties, body: bytes
    ) -> None:
        self.acks.unsettled[method.delivery_tag] = None
        self._inbox.append(
            Arrival(
                tag=method.delivery_tag,
                exchange=method.exchange,
                routing_key=method.routing_key,
                properties=properties,
                body=body,
                at=time.time(),
            )
        )
        self._received += 1
        self._held_bytes += len(body)
        self._arrived.set()
        can_wait = method.exchange == self._lingering_exchange or properties.type == CAN_WAIT
        if not can_wait or len(self._inbox) >= self._prefetch // 4:
            self._is_urgent.set()
        if self._held_bytes > _MOST_HELD_BYTES:
            self._is_full.set()

    async def _handle_batches(self, handle: Handler) -> None:
        while True:
            while not self._inbox:
                self._arrived.clear()
                await self._arrived.wait()
            if not self._is_urgent.is_set() and self._held_bytes < _BATCH_BYTES:
                await wait_for(self._is_urgent, _LINGER)
            batch: list[Arrival] = []
            size = 0
            # Half of the prefetch, so that the next batch arrives while this one is handled.
            while self._inbox and size < _BATCH_BYTES and len(batch) < self._prefetch // 2:
                batch.append(self._inbox.popleft())
                size += len(batch[-1].body)
            if not self._inbox:
                self._is_urgent.clear()
            await handle(batch)
            self._held_bytes -= size
            self._handled += len(batch)
            async with self._progress:
                self._progress.notify_all()
