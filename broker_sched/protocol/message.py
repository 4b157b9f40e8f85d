"""An AMQP message on its way out, independent of the library that sends it."""

from typing import Any

import msgspec

JSON = "application/json"
PERSISTENT = 2
ALWAYS_FITS = 128 * 1024
"""The least `max_message_size` that we need of a broker."""
_ANCHOR_TYPE = "sched-anchor"


class Message(msgspec.Struct, gc=False):
    exchange: str
    routing_key: str | bytes
    """Bytes where a foreign publisher gave one that is not UTF-8."""
    body: bytes
    properties: dict[str, Any]
    """AMQP basic properties, under the names that pika and aio-pika share."""
    best_effort: bool = False
    """For replies: whoever asked may be gone, or may refuse it, and that holds up no job."""


def persistent(exchange: str, routing_key: str | bytes, body: bytes, **properties: Any) -> Message:
    """A JSON message that outlives a restart of the broker."""
    properties.update(content_type=JSON, delivery_mode=PERSISTENT)
    return Message(exchange, routing_key, body, properties)


def reply(reply_to: str | bytes, correlation_id: str | bytes | None, body: bytes) -> Message:
    message = persistent("", reply_to, body, correlation_id=correlation_id)
    message.best_effort = True
    return message


def routing_key_bytes(message: Message) -> bytes:
    key = message.routing_key
    return key.encode() if isinstance(key, str) else key


def routing_key_text(key: str | bytes) -> str:
    """A routing key as text that every database can store."""
    text = key if isinstance(key, str) else key.decode(errors="backslashreplace")
    return text.replace("\0", "\\x00")


def destination(message: Message) -> str:
    """The queue that a job goes to, or the exchange of a message with no routing key."""
    return routing_key_text(message.routing_key) or message.exchange


def anchor(exchange: str, queue: str) -> Message:
    """An empty message that keeps a quorum queue from forgetting the channel that publishes it.

    When a node dies, RabbitMQ 3.13 and 4.2 take back only what a channel's active consumers hold.
    What a cancelled consumer holds comes back when the node does, and only if the queue still
    watches that channel, as a consumer or as a publisher. Any worker discards an anchor.
    """
    return Message(exchange, queue, b"", {"type": _ANCHOR_TYPE}, best_effort=True)


def is_anchor(message_type: str | bytes | None, body: bytes) -> bool:
    return not body and message_type == _ANCHOR_TYPE
