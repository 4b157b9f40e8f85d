"""The properties with which a delivery can safely be published again."""

from typing import Any

import pika
from pika import data, exceptions

from broker_sched.protocol.headers import MOST_HEADER_BYTES, PREFIX, SUBMITTED
from broker_sched.protocol.message import PERSISTENT

# Not `user_id`, which must match the publisher, nor `expiration`, which would cut a wait short.
_KEPT_PROPERTIES = (
    "content_type",
    "content_encoding",
    "priority",
    "correlation_id",
    "reply_to",
    "message_id",
    "timestamp",
    "type",
    "app_id",
)
# With x-death attached, RabbitMQ 3.13 sees a cycle and drops the job. CC and BCC route copies.
_DROPPED_HEADERS = {"x-death", "x-delivery-count", "x-acquired-count", "CC", "BCC", "reason"}
_DROPPED_PREFIXES = (PREFIX, "x-first-death-", "x-last-death-")


def forwarded(properties: pika.BasicProperties, ours: dict[str, Any]) -> dict[str, Any]:
    """Returns the publisher's properties and headers, with `ours` in place of our old headers."""
    received = properties.headers or {}
    headers = {
        name: value
        for name, value in received.items()
        if isinstance(name, str)
        and name not in _DROPPED_HEADERS
        and not name.startswith(_DROPPED_PREFIXES)
    }
    if headers and not fits_in_frame(headers):
        headers = {}
    if isinstance(submitted := received.get(SUBMITTED), int):
        headers[SUBMITTED] = submitted
    kept = {name: getattr(properties, name) for name in _KEPT_PROPERTIES}
    return kept | {"delivery_mode": PERSISTENT, "headers": headers | ours}


def pack_properties(properties: dict[str, Any]) -> bytes:
    """Encodes properties for the store. AMQP's own encoding keeps any value that they can hold."""
    return b"".join(pika.BasicProperties(**properties).encode())


def unpack_properties(packed: bytes) -> pika.BasicProperties:
    return pika.BasicProperties().decode(packed)


def fits_in_frame(headers: dict[str, Any]) -> bool:
    try:
        return data.encode_table([], headers) <= MOST_HEADER_BYTES
    except (exceptions.AMQPError, ValueError):
        return False
