"""Declares the second lane of the retry ladder, if the broker needs it and has room for it.

A namespace of release 0.1 has no such lane. It must go on working under a limit of queues that
leaves no room for one, and so must whatever else needs the room that is left.
"""

import contextlib
import logging

from broker_sched.amqp import errors, ladder
from broker_sched.amqp.connection import Connection
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.topology import Binding, Declaration, Names, Queue

log = logging.getLogger(__name__)


class HighLane:
    """One for each program, which tries no more once it has met the limit."""

    def __init__(self, names: Names) -> None:
        self.is_there = False
        self._lane = ladder.high_lane(names)
        self._has_room = True

    async def declare(self, connection: Connection) -> None:
        if not (self._has_room and ladder.needs_high_lane(connection.version)):
            self.is_there = False
            return
        try:
            # The queues come first, so that no retry enters a lane that is then removed.
            await connection.declare_all(sorted(self._lane, key=lambda d: isinstance(d, Binding)))
        except ConnectionLost as lost:
            if errors.is_queue_limit(lost):
                log.warning("retries of high priority may delay others: %s", lost)
                self._has_room = False
                await _remove_empty(connection, self._lane)
            elif lost.code != errors.ACCESS_REFUSED:  # Then a server has declared it.
                raise errors.declaration_refused(lost) from None
        self.is_there = self._has_room


async def _remove_empty(connection: Connection, lane: list[Declaration]) -> None:
    channel = await connection.channel()
    for each in lane:
        if isinstance(each, Binding):
            unbind = channel.pika.queue_unbind
            await channel.call(unbind, each.destination, each.source, "", each.arguments)
    for each in lane:
        if isinstance(each, Queue):
            channel = channel if channel.is_open else await connection.channel()
            with contextlib.suppress(ConnectionLost):  # It is missing.
                if not await channel.ready_count(each.name):
                    await channel.call(channel.pika.queue_delete, each.name)
    if channel.is_open:
        channel.pika.close()
