"""What a worker must do differently on quorum queues, all of it because it cancels subscriptions.

- A quorum queue redelivers a message that is in transit when its consumer is cancelled, and a
  redelivery looks like a crash. So the worker waits until none is in transit. That cannot be
  known of an empty queue, so `prefetch.should_shrink` then does not cancel at all.
- When a node dies, a quorum queue takes back only what active consumers held. What cancelled ones
  held comes back with the node, and only if the queue still watches their channel. So the worker
  publishes an anchor, and after a lost connection it hands those jobs back itself.
"""

import contextlib
import time

from broker_sched.amqp.acks import Acks
from broker_sched.amqp.framing import FrameWriter
from broker_sched.protocol.message import anchor
from broker_sched.worker.delivery import Delivery

_MAX_CANCEL_WAIT_SECONDS = 1.0


class QuorumQuirks:
    """The precautions for one channel. On classic queues, none of them does anything."""

    def __init__(self, acks: Acks[Delivery], route_exchange: str, *, is_quorum: bool) -> None:
        self.is_quorum = is_quorum
        self.acks = acks
        self.channel = acks.channel
        self._route_exchange = route_exchange
        self._anchored: set[str] = set()

    def anchor_once(self, queue: str) -> None:
        """Publishes to the queue on the consuming channel, so that the queue keeps watching it."""
        if self.is_quorum and queue not in self._anchored:
            self._anchored.add(queue)
            self.channel.check_open()
            FrameWriter(self.channel.pika).send([anchor(self._route_exchange, queue)])

    def deferring_acks(self) -> contextlib.AbstractContextManager[None]:
        """Delays acks while subscriptions are cancelled, since each would let another job leave."""
        return self.acks.deferred() if self.is_quorum else contextlib.nullcontext()

    async def until_none_in_transit(
        self, consumer_tag: str, broker_name: str, prefetch: int
    ) -> None:
        """Waits until no job is in transit: the prefetch is used up, or the queue is empty."""
        if not self.is_quorum:
            return
        deadline = time.monotonic() + _MAX_CANCEL_WAIT_SECONDS
        while self._unsettled_count(consumer_tag) < prefetch:
            if not await self.channel.ready_count(broker_name) or time.monotonic() > deadline:
                return

    def may_be_stranded(self, *, came_from_cancelled: bool) -> bool:
        """Whether the broker may fail to take a delivery back after a lost connection.

        A worker cannot tell a dead node from a cut connection, so it assumes the worse.
        """
        return self.is_quorum and came_from_cancelled

    def _unsettled_count(self, consumer_tag: str) -> int:
        unsettled = self.acks.unsettled.values()
        return sum(delivery.consumer_tag == consumer_tag for delivery in unsettled)
