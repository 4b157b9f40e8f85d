"""Keeps a quorum queue from forgetting a channel whose node dies.

RabbitMQ 3.13 and 4.2 then take back only what the channel's active consumers hold. What a cancelled
one holds comes back when the node does, and only if the queue still watches that channel: as an
active consumer, or as a publisher. So a worker publishes an anchor, which any worker discards.
"""

import pika

from broker_sched.protocol.message import Message

_TYPE = "sched-anchor"


def anchor(exchange: str, queue: str) -> Message:
    return Message(exchange, queue, b"", {"type": _TYPE}, best_effort=True)


def is_anchor(properties: pika.BasicProperties, body: bytes) -> bool:
    return not body and properties.type == _TYPE
