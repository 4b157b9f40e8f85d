"""A worker's subscriptions on one connection: one AMQP consumer for each source not paused.

RabbitMQ applies a prefetch only to a new consumer, so changing it means cancelling and subscribing
again. What a cancelled subscription delivered stays valid, and comes on top of the new prefetch.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import pika

from broker_sched.amqp.acks import Acks
from broker_sched.amqp.connection import Channel
from broker_sched.worker.consume.quorum import QuorumQuirks
from broker_sched.worker.consume.sources import Source, by_channel
from broker_sched.worker.delivery import Delivery

OnMessage = Callable[[Acks[Delivery], Source, Any, Any, pika.BasicProperties, bytes], None]
"""Takes the channel's acks and the source, and then the arguments of a pika callback."""


class Subscriptions:
    """Talks to the broker for a `Consumer`.

    It names queues as tasks do, with no namespace. A name also stands for the foreign queues whose
    jobs belong to that queue.
    """

    def __init__(
        self,
        *,
        channels: Sequence[Channel],
        sources: Sequence[Source],
        route_exchange: str,
        on_message: OnMessage,
    ) -> None:
        """It needs a channel for each group that `by_channel` makes of the sources."""
        self.prefetch = 0
        """The prefetch of each subscription, or 0 while there is none."""
        self.batch_room: dict[str, int] = {}
        """By queue, what its subscription fetches beyond that, so that batches fill."""
        self.paused: set[str] = set()
        """The queues that `subscribe` leaves out."""
        self._per_channel: dict[QuorumQuirks, list[Source]] = {
            QuorumQuirks(Acks(channel), route_exchange, is_quorum=group[0].is_quorum): group
            for channel, group in zip(channels, by_channel(sources), strict=True)
        }
        self._per_source = {
            source: quirks for quirks, group in self._per_channel.items() for source in group
        }
        self._on_message = on_message
        self._source_by_consumer_tag: dict[str, Source] = {}

    def unsettled(self) -> list[Delivery]:
        """The deliveries that are not acknowledged yet."""
        return [delivery for each in self._per_channel for delivery in each.acks.unsettled.values()]

    def count_unsettled(self) -> int:
        return sum(len(each.acks.unsettled) for each in self._per_channel)

    async def subscribe(self, prefetch: int, batch_room: dict[str, int]) -> None:
        """Subscribes to each source that is not paused. Call `cancel` first."""
        for source in self._unpaused():
            quirks = self._per_source[source]
            on_message = functools.partial(self._on_message, quirks.acks, source)
            consumer_tag = await quirks.channel.consume(
                source.broker_name, on_message, prefetch + batch_room.get(source.queue, 0)
            )
            self._source_by_consumer_tag[consumer_tag] = source
            if source.foreign is None:  # Another system's workers would not know an anchor.
                quirks.anchor_once(source.queue)  # Only now is the queue known to exist.
        self.prefetch, self.batch_room = prefetch, batch_room

    async def cancel(self) -> None:
        """Cancels every subscription."""
        prefetches = {source: self._prefetch_of(source) for source in self._per_source}
        self.prefetch, self.batch_room = 0, {}
        with contextlib.ExitStack() as stack:
            for quirks in self._per_channel:
                stack.enter_context(quirks.deferring_acks())
            while self._source_by_consumer_tag:
                consumer_tag, source = self._source_by_consumer_tag.popitem()
                quirks = self._per_source[source]
                await quirks.until_none_in_transit(
                    consumer_tag, source.broker_name, prefetches[source]
                )
                await quirks.channel.call(quirks.channel.pika.basic_cancel, consumer_tag)

    def came_from_cancelled(self, delivery: Delivery) -> bool:
        """Whether the subscription that brought this delivery has been cancelled since."""
        return delivery.consumer_tag not in self._source_by_consumer_tag

    def may_be_stranded(self, delivery: Delivery) -> bool:
        return any(
            quirks.may_be_stranded(came_from_cancelled=self.came_from_cancelled(delivery))
            for quirks in self._per_channel
            if quirks.acks is delivery.acks
        )

    async def ready_count(self, queue: str) -> int:
        """How many jobs wait in a queue. Those that it has sent here have arrived on return."""
        return sum([await self._count(each) for each in self._per_source if each.queue == queue])

    async def until_delivered(self, queue: str) -> None:
        """Returns once the queue has delivered here as many jobs as the prefetch lets it."""
        # A quorum queue may answer a count before it has acted on an ack or a new consumer.
        for consumer_tag, source in list(self._source_by_consumer_tag.items()):
            if source.queue == queue:
                await self._per_source[source].until_none_in_transit(
                    consumer_tag, source.broker_name, self._prefetch_of(source)
                )
        await self.ready_count(queue)

    async def has_ready(self) -> bool:
        """Whether jobs wait in any queue that is not paused. It asks every one of them."""
        counts = [await self._count(source) for source in self._unpaused()]
        return any(counts)

    async def round_trip(self) -> None:
        """Returns once the broker has received all that the channels sent, such as their acks."""
        for group in self._per_channel.values():
            await self._count(group[0])

    async def _count(self, source: Source) -> int:
        return await self._per_source[source].channel.ready_count(source.broker_name)

    def _prefetch_of(self, source: Source) -> int:
        return self.prefetch + self.batch_room.get(source.queue, 0)

    def _unpaused(self) -> list[Source]:
        return [source for source in self._per_source if source.queue not in self.paused]
