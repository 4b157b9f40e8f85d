"""A shortcut through pika for the two things that happen for every job: a delivery and a publish.

Left to pika, their frames cost as much as all the rest of a short job. Jobs in a row mostly have
the same route and properties, so pika still decodes and encodes those, but only when they change.
"""

import contextlib
import functools
import struct
from collections.abc import Iterable
from typing import Any

import msgspec
import pika
from pika import exceptions, frame, spec
from pika.adapters.asyncio_connection import AsyncioConnection

from broker_sched.protocol.message import Message

_START = struct.Struct(">BHI")  # Any frame: type, channel, size.
_HEADER = struct.Struct(">BHIHHQ")  # With class, weight and the size of the body.
_TAG = struct.Struct(">Q?")  # With the redelivered flag.
_DELIVER = struct.pack(">I", spec.Basic.Deliver.INDEX)
_END = bytes([spec.FRAME_END])
_MOST_ROUTES = 64


class Deliver(msgspec.Struct, gc=False):
    """As pika's method of that name."""

    delivery_tag: int
    redelivered: bool
    consumer_tag: str
    exchange: str
    routing_key: str | bytes


class FastPathConnection(AsyncioConnection):
    """Consumers must not change the properties that they get: several deliveries share them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._unread = b""
        self._routes: dict[bytes, tuple[Any, Any, Any]] = {}
        self._last_read = b"", pika.BasicProperties()
        super().__init__(*args, **kwargs)

    def send_at_once(self, data: bytes) -> None:
        """pika would first ask the loop whether the socket has room, which it mostly has."""
        transport: Any = self._transport
        if self.params.ssl_options is None and not transport.get_write_buffer_size():
            with contextlib.suppress(OSError):  # pika meets it again, and knows what to do.
                data = data[transport._sock.send(data) :]
        if data:
            self._adapter_emit_data(data)

    def _adapter_emit_data(self, data: bytes) -> None:
        try:
            super()._adapter_emit_data(data)
        except RuntimeError:
            # uvloop stops watching a socket that was reset, also before pika has read up to there.
            # Not now: a heartbeat that is being sent would set its timer again.
            self._adapter_call_later(0, functools.partial(self.abort, "the connection was reset"))

    def abort(self, why: str) -> None:
        """pika has no public way to drop a connection whose peer does not answer."""
        if not self.is_closed:
            self._terminate_stream(exceptions.StreamLostError(why))

    def _on_data_available(self, data_in: bytes) -> None:
        if not self._unread and (not self.is_open or self._frame_buffer):
            super()._on_data_available(data_in)  # The handshake, and whatever is no broker.
            return
        data, at = self._unread + data_in, 0
        while at + _START.size <= len(data) and not self.is_closed:
            kind, number, size = _START.unpack_from(data, at)
            end = at + size + 8
            if end > len(data) and size <= self.params.frame_max:
                break
            is_delivery = kind == spec.FRAME_METHOD and data.startswith(_DELIVER, at + 7)
            if is_delivery and (after := self._deliver(number, data, at, end)):
                self.bytes_received += after - at  # They count as a heartbeat.
                at = after
            else:
                super()._on_data_available(data[at:end])
                at = end
        self._unread = data[at:]

    def _deliver(self, number: int, data: bytes, at: int, header_at: int) -> int | None:
        """Returns where the message ends, or None for one that pika must see to."""
        try:
            kind, header_on, header_size, _, _, size = _HEADER.unpack_from(data, header_at)
            body_at = header_at + header_size + 8
            body_start = _START.unpack_from(data, body_at)
        except struct.error:
            return None
        end: int = body_at + size + 8
        channel = self._channels.get(number)
        is_whole = body_start == (spec.FRAME_BODY, number, size) and end <= len(data)
        if not is_whole or (kind, header_on) != (spec.FRAME_HEADER, number):
            return None

        tag_at = at + 12 + data[at + 11]
        same = data[at + 11 : tag_at] + data[tag_at + _TAG.size : header_at]
        if (route := self._routes.get(same)) is None:
            if len(self._routes) == _MOST_ROUTES:
                self._routes.clear()
            method = spec.Basic.Deliver().decode(data[at + 11 : header_at - 1])
            route = self._routes[same] = method.consumer_tag, method.exchange, method.routing_key
        if channel is None or not channel.is_open or route[0] not in channel._consumers:
            return None

        if (packed := data[header_at + _HEADER.size : body_at - 1]) != self._last_read[0]:
            try:
                self._last_read = packed, pika.BasicProperties().decode(packed)
            except Exception:
                return None
        delivered: Any = Deliver(*_TAG.unpack_from(data, tag_at), *route)
        channel._consumers[route[0]](
            channel, delivered, self._last_read[1], data[body_at + 7 : end - 1]
        )
        return end


class FrameWriter:
    """Publishes on one channel, which must be open."""

    def __init__(self, channel: Any) -> None:
        self._connection = channel.connection
        self._number: int = channel.channel_number
        self._route: object = None
        self._properties: object = None
        self._method = self._packed = b""

    def send(self, messages: Iterable[Message]) -> None:
        """All of them, or none if one cannot be encoded."""
        number, longest = self._number, self._connection.params.frame_max - 8
        pieces: list[bytes] = []
        for message in messages:
            route: Any = message.exchange, message.routing_key, not message.best_effort
            if route != self._route:
                publish = spec.Basic.Publish(0, *route)
                self._method, self._route = frame.Method(number, publish).marshal(), route
            # With the types, since 1 equals True. Only a foreign header can be nested.
            kinds = [*map(type, (message.properties.get("headers") or {}).values())]
            if (message.properties, kinds) != self._properties or dict in kinds or list in kinds:
                self._packed = b"".join(pika.BasicProperties(**message.properties).encode()) + _END
                self._properties = message.properties, kinds
            body, size = message.body, len(self._packed) + 11
            header = _HEADER.pack(spec.FRAME_HEADER, number, size, spec.Basic.INDEX, 0, len(body))
            pieces += (self._method, header, self._packed)
            for start in range(0, len(body), longest):
                part = body[start : start + longest]
                pieces += (_START.pack(spec.FRAME_BODY, number, len(part)), part, _END)
        if pieces:
            self._connection.send_at_once(b"".join(pieces))
