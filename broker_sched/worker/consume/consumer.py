"""The consumers on one connection: how much they fetch, and what goes back to the queue.

RabbitMQ applies a prefetch only to a new consumer, so changing it means cancelling and consuming
again. What the old consumer delivered stays valid, and comes on top of the new limit.
"""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import pika

from broker_sched.amqp.acks import Acks
from broker_sched.amqp.connection import Channel
from broker_sched.amqp.framing import FrameWriter
from broker_sched.amqp.topology import Names
from broker_sched.protocol.message import anchor, is_anchor
from broker_sched.worker.consume.prefetch import MOST_EXTRA, SLOW, PrefetchPolicy
from broker_sched.worker.delivery import Delivery
from broker_sched.worker.execute.slots import Slots

log = logging.getLogger("broker_sched.worker")

_LONGEST_WAIT = 1.0


class Intake:
    def __init__(
        self,
        channel: Channel,
        queues: list[str],
        names: Names,
        slots: Slots,
        pace: PrefetchPolicy,
        admit: Callable[[Delivery, bool], None],
        hand_back: Callable[[Delivery], None],
        tell_runs_alone: Callable[[Delivery], Awaitable[None]],
        *,
        is_quorum: bool,
    ) -> None:
        self.acks: Acks[Delivery] = Acks(channel)
        self.is_draining = False
        self.has_let_go = False
        self._channel = channel
        self._queues = {queue: names.queue(queue) for queue in queues}
        self._unanchored = {queue: anchor(names.route, queue) for queue in queues if is_quorum}
        self._paused: set[str] = set()
        self._pause_is_new = False
        self._slots = slots
        self._pace = pace
        self._admit = admit
        self._hand_back = hand_back
        self._tell_runs_alone = tell_runs_alone
        self._is_quorum = is_quorum
        self._consumers: dict[str, str] = {}
        """The broker's name of each one's queue."""
        self._prefetch = 0
        self._fill_is_due = False
        self._recounting: list[Delivery] = []
        self._solitary: Delivery | None = None

    @property
    def is_tight(self) -> bool:
        """Whether a free slot needs `adjust` to get a job."""
        return self._prefetch < self._slots.size or bool(self._slots.reserved() or self._recounting)

    def hold_until_settled(self, delivery: Delivery) -> None:
        """Starts no job before the broker has this ack: a crash now would double the message."""
        self._recounting.append(delivery)
        self._slots.is_paused = True

    def run_alone(self, delivery: Delivery) -> None:
        if self._solitary is None:
            self._solitary = delivery
            self._slots.is_paused = True
        else:
            self._hand_back(delivery)

    def set_paused(self, queues: set[str]) -> None:
        if (paused := queues & self._queues.keys()) != self._paused:
            self._paused, self._pause_is_new = paused, True
            self._slots.is_paused = True  # Until their jobs are handed back.
            log.info("paused queues: %s", ", ".join(sorted(paused)) or "none")

    def give_up(self) -> None:
        """After a lost connection. The broker takes back the rest without waiting for its node."""
        waiting = self._slots.withdraw()
        if self._solitary and self._solitary.started_at is None and self._solitary not in waiting:
            waiting.append(self._solitary)
        for delivery in waiting:
            if self._is_quorum and delivery.consumer not in self._consumers:
                self._hand_back(delivery)

    async def has_backlog(self) -> bool:
        return await self._has_ready() or bool(self.acks.unsettled)

    async def adjust(self) -> None:
        """Brings the consumers in line with the work. It runs every tick, never twice at once."""
        while self._pause_is_new:
            self._pause_is_new = False
            await self._cancel()
            await self._return([d for d in self._slots.waiting() if d.queue in self._paused])
        if self.is_draining:
            await self._let_go()
        elif self._solitary is not None and not self._solitary.is_settled:
            await self._clear_the_way(self._solitary)
        else:
            self._solitary = None
            await self._resize()
            await self._release_slots()
            await self._resume()

    async def _resize(self) -> None:
        size, now = self._slots.size, time.time()
        slow = sum(now - (d.started_at or now) > SLOW for d in self._slots.running())
        extra = self._pace.extra(size - slow)
        self._slots.reserves = len(self._queues) > 1 and not extra
        if self._prefetch > (most := size + 2 * extra) and await self._may_shrink_to(most):
            await self._cancel()
        await self._return(await self._overdue(now))
        held = len(self._slots)
        if len(self.acks.unsettled) - held > 2 * MOST_EXTRA + size:
            return  # The broker is not confirming, and each new consumer would fetch more.
        if extra:
            if self._prefetch < size + extra / 2 and held < size + extra:
                await self._consume(size + extra)
        elif self.is_tight and held < size and self._prefetch + self._held_by_old() < size:
            await self._consume(size - held)

    async def _may_shrink_to(self, most: int) -> bool:
        """On a quorum queue, only a backlog makes it both needed and safe to cancel."""
        return not self._is_quorum or (len(self._slots) > most and await self._has_ready())

    async def _has_ready(self) -> bool:
        return any([await self._channel.ready_count(name) for name in self._active().values()])

    async def _release_slots(self) -> None:
        """A queue sends its next job only after the ack, and that job may outrank those here."""
        settled = [delivery for delivery in self._slots.reserved() if delivery.is_settled]
        for queue in {delivery.queue for delivery in settled}:
            await self._channel.ready_count(self._queues[queue])
        self._slots.release(settled)

    async def _overdue(self, now: float) -> list[Delivery]:
        waiting = self._slots.waiting()
        overdue = [d for d in waiting if now - d.waiting_since > _LONGEST_WAIT]
        if overdue and len(self._queues) > 1:
            # Comparing queues means holding the first job of each. Behind a backlog it would lose
            # its turn for nothing: other workers have work, and it is next in line here.
            for queue, first in {d.queue: d for d in reversed(waiting)}.items():
                is_next = first in overdue and first.picked_at >= self._slots.newest_started
                if is_next and await self._channel.ready_count(self._queues[queue]):
                    first.waiting_since = now
                    overdue.remove(first)
        return overdue

    async def _return(self, deliveries: list[Delivery]) -> None:
        if deliveries:
            await self._cancel()  # Or they would come straight back.
            for delivery in self._slots.withdraw(set(deliveries).__contains__):
                self._hand_back(delivery)

    async def _let_go(self) -> None:
        await self._cancel()
        await self._return(self._slots.waiting())
        if (solitary := self._solitary) and solitary.started_at is None:
            self._solitary = None
            self._hand_back(solitary)
        self.has_let_go = True

    async def _clear_the_way(self, solitary: Delivery) -> None:
        if solitary.started_at is None:
            await self._cancel()
            await self._return(self._slots.waiting())
            if len(self.acks.unsettled) == 1 and not self._slots:
                await self._tell_runs_alone(solitary)
                await self._round_trip()
                if self.is_draining:
                    return
                self._slots.release(self._slots.reserved())
                self._slots.add(solitary)
                self._unpause()

    async def _resume(self) -> None:
        if recounted := len(self._recounting):
            if not all(delivery.is_settled for delivery in self._recounting):
                return
            await self._round_trip()
            del self._recounting[:recounted]
        if not self._recounting and self._solitary is None:
            self._unpause()

    def _unpause(self) -> None:
        self._slots.is_paused = self.is_draining or self._pause_is_new
        self._slots.fill()

    async def _consume(self, prefetch: int) -> None:
        await self._cancel()
        several = len(self._queues) > 1
        if several:  # See each queue's best job before any starts.
            self._slots.is_paused = True
        for queue, name in self._active().items():
            on_message = functools.partial(self._on_message, queue)
            self._consumers[await self._channel.consume(name, on_message, prefetch)] = name
            if message := self._unanchored.pop(
                queue, None
            ):  # Now that the queue is known to exist.
                self._channel.check_open()
                FrameWriter(self._channel.pika).send([message])
        self._prefetch = prefetch
        if several:
            await self.has_backlog()

    async def _cancel(self) -> None:
        prefetch, self._prefetch = self._prefetch, 0
        with self.acks.deferred() if self._is_quorum else contextlib.nullcontext():
            while self._consumers:
                consumer, queue = self._consumers.popitem()
                if self._is_quorum:
                    await self._until_none_is_on_its_way(consumer, queue, prefetch)
                await self._channel.call(self._channel.pika.basic_cancel, consumer)

    async def _until_none_is_on_its_way(self, consumer: str, queue: str, prefetch: int) -> None:
        """A quorum queue redelivers what a cancel overtakes, and that looks like a crash."""
        deadline = time.monotonic() + _LONGEST_WAIT
        while sum(each.consumer == consumer for each in self.acks.unsettled.values()) < prefetch:
            if not await self._channel.ready_count(queue) or time.monotonic() > deadline:
                return

    async def _round_trip(self) -> None:
        await self._channel.ready_count(next(iter(self._queues.values())))

    def _active(self) -> dict[str, str]:
        return {queue: name for queue, name in self._queues.items() if queue not in self._paused}

    def _held_by_old(self) -> int:
        held = self._slots.running() + self._slots.waiting()
        return sum(delivery.consumer not in self._consumers for delivery in held)

    def _on_message(
        self, queue: str, _: object, method: Any, properties: pika.BasicProperties, body: bytes
    ) -> None:
        delivery = Delivery(self.acks, method, queue, properties, body)
        if is_anchor(properties.type, body):
            self.acks.ack([delivery.tag])
            return
        self._admit(delivery, method.redelivered)
        if not self._fill_is_due:  # After the whole read, so that its best job goes first.
            self._fill_is_due = True
            asyncio.get_running_loop().call_soon(self._fill)

    def _fill(self) -> None:
        self._fill_is_due = False
        self._slots.fill()
