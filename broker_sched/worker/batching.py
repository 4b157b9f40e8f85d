"""Publishes what follows from deliveries, and acknowledges them once the broker has confirmed.

Whatever was settled in one turn of the loop goes out together, so batches grow with the load and
an idle worker waits for nothing.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from broker_sched.amqp.acks import Acks
from broker_sched.amqp.publisher import Publisher
from broker_sched.loops import BackgroundTasks
from broker_sched.model import codec
from broker_sched.protocol.events import Event, pack_events
from broker_sched.protocol.message import Message, persistent
from broker_sched.worker.delivery import Delivery
from broker_sched.worker.settle import Consequences

_BATCH_BYTES = 512 * 1024
_MOST_FLIGHTS = 100


class Settler:
    def __init__(
        self, publisher: Publisher, events_exchange: str, worker: str, on_ack: Callable[[], None]
    ) -> None:
        self._on_ack = on_ack
        self._publisher = publisher
        self._exchange = events_exchange
        self._worker = worker
        self._flights = BackgroundTasks()
        self._is_due = False
        self._begin_batch()

    @property
    def is_backed_up(self) -> bool:
        return len(self._flights) > _MOST_FLIGHTS

    def settle(self, delivery: Delivery, consequences: Consequences) -> None:
        event, messages = consequences
        self._deliveries.append(delivery)
        self._messages += messages
        self.report(event)

    def report(self, event: Event | None) -> None:
        if event is not None:
            encoded = codec.encode(event)
            self._events.append(encoded)
            self._size += len(encoded)
        if self._size >= _BATCH_BYTES:
            self.flush()
        elif not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        if self._events:
            body = pack_events(self._worker, self._events)
            self._messages.insert(0, persistent(self._exchange, "", body))
        if self._messages:
            self._flights.start(self._send(self._messages, self._deliveries))
        self._begin_batch()

    async def finish(self, seconds: float) -> bool:
        """Whether all was confirmed in time. The broker delivers the rest again."""
        self.flush()
        try:
            await asyncio.wait_for(self._flights.wait(), seconds)
        except TimeoutError:
            await self._flights.cancel()
            return False
        return True

    def _begin_batch(self) -> None:
        self._events: list[bytes] = []
        self._messages: list[Message] = []
        self._deliveries: list[Delivery] = []
        self._size = 0
        self._is_due = False

    async def _send(self, messages: list[Message], deliveries: list[Delivery]) -> None:
        await self._publisher.send(messages)
        tags: defaultdict[Acks[Delivery], list[int]] = defaultdict(list)
        for delivery in deliveries:
            delivery.is_settled = True
            tags[delivery.acks].append(delivery.tag)
        for acks, settled in tags.items():
            acks.ack(settled)
        self._on_ack()
