"""A worker's subscriptions on one channel: one AMQP consumer for each queue that is not paused.

RabbitMQ applies a prefetch only to a new consumer, so changing it means cancelling and subscribing
again. What a cancelled subscription delivered stays valid, and comes on top of the new prefetch.
"""

import functools
from collections.abc import Callable
from typing import Any

import pika

from broker_sched.amqp.connection import Channel
from broker_sched.amqp.topology import Names
from broker_sched.worker.consume.quorum import QuorumQuirks
from broker_sched.worker.delivery import Delivery

OnMessage = Callable[[str, Any, Any, pika.BasicProperties, bytes], None]
"""Takes the queue's name, and then the arguments of a pika callback."""


class Subscriptions:
    """Talks to the broker for a `Consumer`. It names queues as tasks do, with no namespace."""

    def __init__(
        self,
        *,
        channel: Channel,
        queues: list[str],
        names: Names,
        quirks: QuorumQuirks,
        on_message: OnMessage,
    ) -> None:
        self.prefetch = 0
        """The prefetch of each subscription, or 0 while there is none."""
        self.paused: set[str] = set()
        """The queues that `subscribe` leaves out."""
        self._channel = channel
        self._broker_names = {queue: names.queue(queue) for queue in queues}
        self._quirks = quirks
        self._on_message = on_message
        self._broker_name_by_consumer_tag: dict[str, str] = {}

    async def subscribe(self, prefetch: int) -> None:
        """Subscribes to each queue that is not paused. Call `cancel` first."""
        for queue, broker_name in self._unpaused().items():
            on_message = functools.partial(self._on_message, queue)
            consumer_tag = await self._channel.consume(broker_name, on_message, prefetch)
            self._broker_name_by_consumer_tag[consumer_tag] = broker_name
            self._quirks.anchor_once(queue)  # Only now is the queue known to exist.
        self.prefetch = prefetch

    async def cancel(self) -> None:
        """Cancels every subscription."""
        prefetch = self.prefetch
        self.prefetch = 0
        with self._quirks.deferring_acks():
            while self._broker_name_by_consumer_tag:
                consumer_tag, broker_name = self._broker_name_by_consumer_tag.popitem()
                await self._quirks.until_none_in_transit(consumer_tag, broker_name, prefetch)
                await self._channel.call(self._channel.pika.basic_cancel, consumer_tag)

    def came_from_cancelled(self, delivery: Delivery) -> bool:
        """Whether the subscription that brought this delivery has been cancelled since."""
        return delivery.consumer_tag not in self._broker_name_by_consumer_tag

    async def ready_count(self, queue: str) -> int:
        """How many jobs wait in a queue. Those that it has sent here have arrived on return."""
        return await self._channel.ready_count(self._broker_names[queue])

    async def until_delivered(self, queue: str) -> None:
        """Returns once the queue has delivered here as many jobs as the prefetch lets it."""
        broker_name = self._broker_names[queue]
        # A quorum queue may answer a count before it has acted on an ack or a new consumer.
        for consumer_tag, its_queue in list(self._broker_name_by_consumer_tag.items()):
            if its_queue == broker_name:
                await self._quirks.until_none_in_transit(consumer_tag, broker_name, self.prefetch)
        await self.ready_count(queue)

    async def has_ready(self) -> bool:
        """Whether jobs wait in any queue that is not paused. It asks every one of them."""
        counts = [await self._channel.ready_count(name) for name in self._unpaused().values()]
        return any(counts)

    async def round_trip(self) -> None:
        """Returns once the broker has received all that this channel sent, such as its acks."""
        await self.ready_count(next(iter(self._broker_names)))

    def _unpaused(self) -> dict[str, str]:
        return {
            queue: broker_name
            for queue, broker_name in self._broker_names.items()
            if queue not in self.paused
        }
