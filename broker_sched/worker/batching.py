"""Publishes a worker's events and messages in batches, and then acknowledges their deliveries.

Whatever was added in one iteration of the event loop goes out together. So batches grow with the
load, and an idle worker waits for nothing.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from broker_sched.amqp.acks import Acks
from broker_sched.amqp.publisher import Publisher
from broker_sched.amqp.sizes import TooLarge
from broker_sched.amqp.topology import Names
from broker_sched.loops import BackgroundTasks
from broker_sched.model import codec
from broker_sched.protocol.events import Event, pack_events
from broker_sched.protocol.message import ALWAYS_FITS, Message, persistent
from broker_sched.worker.delivery import Delivery

_MAX_EVENT_BYTES = ALWAYS_FITS - 4096
"""The most that the events of one message take, which leaves room for the worker's name."""
LARGE_EVENT_BYTES = 96 * 1024
"""An event with a larger result may not fit into a message of that size."""
_MAX_UNCONFIRMED_BATCHES = 100


class BatchPublisher:
    """Acknowledges a delivery only after the broker has confirmed all that follows from it."""

    def __init__(
        self,
        *,
        publisher: Publisher,
        names: Names,
        worker_name: str,
        on_ack: Callable[[], None],
    ) -> None:
        self._publisher = publisher
        self._names = names
        self._worker_name = worker_name
        self._on_ack = on_ack
        self._unconfirmed = BackgroundTasks()
        self._begin_batch()

    @property
    def is_backed_up(self) -> bool:
        """Whether the broker has fallen far behind with its confirms."""
        return len(self._unconfirmed) > _MAX_UNCONFIRMED_BATCHES

    def add(self, delivery: Delivery, event: Event | None, messages: list[Message]) -> None:
        """Publishes the event and the messages soon, and then acknowledges the delivery."""
        if event is not None:
            self.add_event(event)  # First, since it may begin a new batch.
        self._deliveries.append(delivery)
        self._messages += messages
        if not self._is_flush_scheduled:
            self._flush_soon()

    def add_event(self, event: Event) -> None:
        """Publishes an event soon. That alone acknowledges no delivery."""
        encoded = codec.encode(event)
        if self._event_bytes + len(encoded) > _MAX_EVENT_BYTES:
            self.flush()
        self._events.append(encoded)
        self._event_bytes += len(encoded) + 1
        if not self._is_flush_scheduled:
            self._flush_soon()

    def try_event(self, event: Event, on_answer: Callable[[TooLarge | None], None]) -> None:
        """Publishes a large event by itself, and then says whether the broker has refused it."""

        async def publish() -> None:
            try:
                await self._publisher.send([self._message_of([codec.encode(event)])])
            except TooLarge as refusal:
                on_answer(refusal)
            else:
                on_answer(None)
            self.flush()  # Now, so that `finish` waits for what follows.

        self._unconfirmed.start(publish())

    def flush(self) -> None:
        """Starts to publish the current batch, with all of its events in one message."""
        if self._events:
            self._messages.insert(0, self._message_of(self._events))
        if self._messages or self._deliveries:
            self._unconfirmed.start(self._publish_and_ack(self._messages, self._deliveries))
        self._begin_batch()

    async def finish(self, seconds: float) -> bool:
        """Waits for all confirms, and returns whether they came in time.

        The broker delivers a job again whose batch it did not confirm.
        """
        self.flush()
        try:
            await asyncio.wait_for(self._unconfirmed.wait(), seconds)
        except TimeoutError:
            await self._unconfirmed.cancel()
            return False
        return True

    def _message_of(self, events: list[bytes]) -> Message:
        return persistent(self._names.events, "", pack_events(self._worker_name, events))

    def _begin_batch(self) -> None:
        self._events: list[bytes] = []
        self._messages: list[Message] = []
        self._deliveries: list[Delivery] = []
        self._event_bytes = 0
        self._is_flush_scheduled = False

    def _flush_soon(self) -> None:
        self._is_flush_scheduled = True
        asyncio.get_running_loop().call_soon(self.flush)

    async def _publish_and_ack(self, messages: list[Message], deliveries: list[Delivery]) -> None:
        send = self._publisher.send_what_fits
        too_large = await send([m for m in messages if m.exchange != self._names.dead])
        # Only after its event, which has the error. Two queues keep no order between them.
        too_large += await send([m for m in messages if m.exchange == self._names.dead])
        refused = {d for d in deliveries for message in too_large if message.body is d.body}
        for delivery in list(refused):  # A foreign queue may have nowhere to dead-letter to.
            letter = delivery.smaller_dead_letter(self._names.dead)
            if letter is not None and not await send([letter]):
                refused.remove(delivery)
        # After a lost connection, one batch can hold deliveries of several channels.
        tags_by_channel: defaultdict[Acks[Delivery], list[int]] = defaultdict(list)
        for delivery in deliveries:
            delivery.is_settled = True
            if delivery in refused:
                # The limit was lowered after the job's submit. The broker can still dead-letter it.
                delivery.acks.reject(delivery.tag)
            else:
                tags_by_channel[delivery.acks].append(delivery.tag)
        for acks, tags in tags_by_channel.items():
            acks.ack(tags)
        self._on_ack()
