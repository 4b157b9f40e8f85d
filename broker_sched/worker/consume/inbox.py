"""A queue of the worker's own, for its shards of broadcasts."""

import functools
import logging
import secrets

from broker_sched.amqp import errors
from broker_sched.amqp.acks import Acks
from broker_sched.amqp.connection import Channel, Connection
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.topology import Names
from broker_sched.model.broadcast import new_address
from broker_sched.worker.consume.sources import Source
from broker_sched.worker.consume.subscriptions import OnMessage
from broker_sched.worker.delivery import Delivery

log = logging.getLogger("broker_sched.worker")

_MOST_HELD = 100
_REFUSALS = (errors.ACCESS_REFUSED, errors.PRECONDITION_FAILED)
"""A lack of permission, and a limit on the number of queues."""


class Inbox:
    """The queue ends with its connection, so a dead worker leaves none. Its address stays."""

    def __init__(self, names: Names, most_held: int) -> None:
        self._address = new_address()
        self.address: str | None = self._address
        """None while the broker does not let this worker have an inbox."""
        self._names = names
        self._most_held = min(most_held, _MOST_HELD)
        self._connection: Connection | None = None
        self._queue = ""
        self._acks: Acks[Delivery] | None = None

    @property
    def is_full(self) -> bool:
        """Whether shards may wait in the queue because the worker holds so many."""
        return len(self.unsettled()) >= self._most_held

    @property
    def channels(self) -> list[Channel]:
        return [] if self._acks is None else [self._acks.channel]

    def unsettled(self) -> list[Delivery]:
        return [] if self._acks is None else list(self._acks.unsettled.values())

    async def declare(self, connection: Connection) -> None:
        """Makes the queue, once for each connection. Other jobs run even if the broker refuses."""
        if connection is self._connection:
            return
        self._connection, self._acks = connection, None
        self._queue = self._names.inbox(secrets.token_hex(8))  # The last one may still be there.
        try:
            channel = await connection.channel()
            arguments = {"x-queue-type": "classic"}
            await channel.call(
                channel.pika.queue_declare, self._queue, exclusive=True, arguments=arguments
            )
            await channel.call(
                channel.pika.queue_bind, self._queue, self._names.route, self._address
            )
        except ConnectionLost as lost:
            if lost.code not in _REFUSALS:
                raise
            log.warning("this worker gets no broadcasts, since it may not have an inbox: %s", lost)
            self.address = None
        else:
            self.address, self._acks = self._address, Acks(channel)

    async def subscribe(self, on_message: OnMessage) -> None:
        if self._acks is not None:
            source = Source(self._address, self._queue, is_quorum=False)
            receive = functools.partial(on_message, self._acks, source)
            await self._acks.channel.consume(self._queue, receive, self._most_held)
