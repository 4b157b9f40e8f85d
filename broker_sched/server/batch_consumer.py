"""One of the tracker's queues, read in batches that grow with the load."""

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
from broker_sched.settings import MIB

_PREFETCH = 2048
# A commit for each copy would take more processor time than its submit does.
_LINGER = 0.05
_BATCH_BYTES = 2 * MIB
_MOST_HELD_BYTES = 8 * MIB


class Arrival(msgspec.Struct, gc=False):
    tag: int
    exchange: str
    routing_key: str | bytes
    properties: pika.BasicProperties
    body: bytes
    at: float
    is_redelivered: bool = False


class BatchConsumer:
    def __init__(self, channel: Channel, queue: str, can_wait: str | None = None) -> None:
        """What came through the exchange `can_wait` lingers until somebody needs it."""
        self._can_wait = can_wait
        self._is_urgent = asyncio.Event()
        self.acks: Acks[None] = Acks(channel)
        self._channel = channel
        self._queue = queue
        self._inbox: collections.deque[Arrival] = collections.deque()
        self._received = self._settled = self._held_bytes = 0
        self._arrived = asyncio.Event()
        self._is_full = asyncio.Event()
        self._progress = asyncio.Condition()

    async def run(self, settle: Callable[[list[Arrival]], Awaitable[None]]) -> None:
        await first_of(self._consume(), self._hand_on(settle), self._channel.until_lost())

    async def caught_up(self) -> None:
        """Returns once all that was in the queue before this call is settled."""
        goal = math.inf
        while self._settled < goal:
            # This may count a message twice, or one that then expires: so count again when idle.
            ready = await self._channel.ready_count(self._queue)
            goal = min(goal, self._received + ready)
            self._is_urgent.set()
            async with self._progress:
                while self._settled < min(goal, self._received):
                    await self._progress.wait()

    async def settled(self) -> None:
        await self._channel.ready_count(self._queue)  # What is on its way here arrives first.
        goal = self._received
        self._is_urgent.set()
        async with self._progress:
            await self._progress.wait_for(lambda: self._settled >= goal)

    async def _consume(self) -> None:
        """A prefetch counts messages, so large ones are held off by cancelling for a while."""
        # One consumer stays active, for the reason that a worker needs an anchor.
        await self._channel.consume(self._queue, self._on_message, 1)
        while True:
            self._is_full.clear()
            consumer = await self._channel.consume(self._queue, self._on_message, _PREFETCH)
            await self._is_full.wait()
            await self._channel.call(self._channel.pika.basic_cancel, consumer)
            async with self._progress:
                await self._progress.wait_for(lambda: self._held_bytes < _BATCH_BYTES)

    def _on_message(
        self, _: object, method: Any, properties: pika.BasicProperties, body: bytes
    ) -> None:
        tag = method.delivery_tag
        self.acks.unsettled[tag] = None
        route = method.exchange, method.routing_key
        self._inbox.append(Arrival(tag, *route, properties, body, time.time(), method.redelivered))
        self._received += 1
        self._held_bytes += len(body)
        self._arrived.set()
        if method.exchange != self._can_wait or len(self._inbox) >= _PREFETCH // 4:
            self._is_urgent.set()
        if self._held_bytes > _MOST_HELD_BYTES:
            self._is_full.set()

    async def _hand_on(self, settle: Callable[[list[Arrival]], Awaitable[None]]) -> None:
        while True:
            while not self._inbox:
                self._arrived.clear()
                await self._arrived.wait()
            if not self._is_urgent.is_set() and self._held_bytes < _BATCH_BYTES:
                await wait_for(self._is_urgent, _LINGER)
            batch, size = [], 0
            while self._inbox and size < _BATCH_BYTES:
                batch.append(self._inbox.popleft())
                size += len(batch[-1].body)
            if not self._inbox:
                self._is_urgent.clear()
            await settle(batch)
            self._held_bytes -= size
            self._settled += len(batch)
            async with self._progress:
                self._progress.notify_all()
