"""A fast path through pika for the two things that happen for every job: a delivery and a publish.

Left to pika, their frames cost as much as all the rest of a short job. Jobs in a row mostly have
the same route and properties, so pika still decodes and encodes those, but only when they change.

A frame is a 7-byte start (type, channel, payload size), the payload and one end byte, which is
where the 7 and the 8 below come from. A message is a method frame (deliver or publish), a content
header frame with the properties, and its body frames. A deliver's payload is a 4-byte method id,
the consumer tag with a length byte before it (at offset 11 of the frame), the delivery tag, the
redelivered flag, the exchange and the routing key.
"""

import contextlib
import functools
import select
import socket
import struct
from collections.abc import Iterable
from typing import Any

import msgspec
import pika
from pika import exceptions, frame, spec
from pika.adapters.asyncio_connection import AsyncioConnection

from broker_sched.protocol.message import Message

_FRAME_START = struct.Struct(">BHI")  # Any frame: type, channel, size.
_CONTENT_HEADER = struct.Struct(">BHIHHQ")  # A frame start, then class, weight and body size.
_DELIVERY_TAG = struct.Struct(">Q?")  # The tag, then the redelivered flag.
_ACK = struct.Struct(">BHIIQ?B")  # A frame start, the method id, the tag, `multiple` and the end.
_DELIVER_METHOD = struct.pack(">I", spec.Basic.Deliver.INDEX)
_FRAME_END = bytes([spec.FRAME_END])
_MOST_ROUTES = 64

ONE_WRITE = 8192
"""So many bytes fit into the buffer of an idle socket."""


class Deliver(msgspec.Struct, gc=False):
    """A cheaper stand-in for `pika.spec.Basic.Deliver`, with the same fields."""

    delivery_tag: int
    redelivered: bool
    consumer_tag: str
    exchange: str
    routing_key: str | bytes


class FastPathConnection(AsyncioConnection):
    """A pika connection that parses deliveries itself.

    Consumers must not change the properties that they get: several deliveries share them.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._unread = b""
        self._routes: dict[bytes, tuple[Any, Any, Any]] = {}
        self._last_properties = b"", pika.BasicProperties()
        super().__init__(*args, **kwargs)

    @property
    def socket(self) -> Any:
        """None once the connection is closed."""
        return getattr(self._transport, "_sock", None)

    @property
    def is_ending(self) -> bool:
        """Whether the socket is given up, which the channels learn a moment later."""
        transport: Any = self._transport
        return transport is None or bool(transport._state != transport._STATE_ACTIVE)

    def send_at_once(self, data: bytes) -> None:
        """Writes straight to the socket, and leaves to pika only what does not fit.

        pika would first ask the event loop whether the socket has room, which it mostly has.
        """
        transport: Any = self._transport
        if self.params.ssl_options is None and not transport.get_write_buffer_size():
            with contextlib.suppress(OSError):  # pika's write gets the error too, and handles it.
                data = data[transport._sock.send(data) :]
        if data:
            self._adapter_emit_data(data)

    def stop_reading(self) -> bool:
        """Leaves the socket to another thread, if it is plain TCP and between two frames."""
        transport: Any = self._transport
        if not self.is_open or self.is_ending or self.params.ssl_options:
            return False
        if self._unread or self._frame_buffer or transport.get_write_buffer_size():
            return False
        transport._nbio.remove_reader(transport._sock.fileno())
        return True

    def resume_reading(self) -> None:
        """Also reads what has come meanwhile, so that a lost connection shows at once."""
        transport: Any = self._transport
        if not self.is_ending:
            transport._nbio.set_reader(transport._sock.fileno(), transport._on_socket_readable)
            transport._on_socket_readable()

    def send_whole(self, data: bytes) -> bool:
        """After `stop_reading`, sends frames in one write, unless the broker has spoken first.

        The loop may still write a heartbeat, which cannot land inside another write.
        """
        sock = self.socket
        if sock is None or len(data) > ONE_WRITE or _is_readable(sock, 0):
            return False
        with contextlib.suppress(OSError):
            if sock.send(data) == len(data):
                return True
            sock.shutdown(socket.SHUT_RDWR)  # Nothing can follow half a frame.
        return False

    def take_ack(self, channel_number: int, tag: int, seconds: float) -> bool:
        """After `stop_reading`, reads the next frame if it comes in time and is this ack."""
        sock, ack = self.socket, ack_frame(channel_number, tag, multiple=False)
        if sock is None or not _is_readable(sock, seconds):
            return False
        try:
            if sock.recv(len(ack), socket.MSG_PEEK) != ack:
                return False
            self.bytes_received += len(sock.recv(len(ack)))
        except OSError:
            return False  # The loop will find the connection closed.
        return True

    def _adapter_emit_data(self, data: bytes) -> None:
        try:
            super()._adapter_emit_data(data)
        except RuntimeError:
            # uvloop stops watching a socket that was reset, even before pika has read the reset.
            # The abort is put off, because a heartbeat that is being sent would restart its timer.
            self._adapter_call_later(0, functools.partial(self.abort, "the connection was reset"))

    def abort(self, why: str) -> None:
        """Drops the connection without waiting for the peer, which pika's API cannot do."""
        if not self.is_closed:
            self._terminate_stream(exceptions.StreamLostError(why))

    def _on_data_available(self, data_in: bytes) -> None:
        if not self._unread and (not self.is_open or self._frame_buffer):
            # pika handles the handshake, and a peer that does not speak AMQP.
            super()._on_data_available(data_in)
            return
        data, at = self._unread + data_in, 0
        while at + _FRAME_START.size <= len(data) and not self.is_closed:
            kind, channel_number, size = _FRAME_START.unpack_from(data, at)
            end = at + size + 8
            if end > len(data) and size <= self.params.frame_max:
                break
            is_delivery = kind == spec.FRAME_METHOD and data.startswith(_DELIVER_METHOD, at + 7)
            if is_delivery and (after := self._deliver(channel_number, data, at, end)):
                self.bytes_received += after - at  # pika's heartbeat check watches this count.
                at = after
            else:
                super()._on_data_available(data[at:end])
                at = end
        self._unread = data[at:]

    def _deliver(self, channel_number: int, data: bytes, at: int, header_at: int) -> int | None:
        """Passes the message that starts at `at` to its consumer, and returns where it ends.

        Returns None, with nothing delivered, for a message that pika must handle: for example
        one that has not arrived in full, or whose body is not exactly one frame.
        """
        try:
            header = _CONTENT_HEADER.unpack_from(data, header_at)
            kind, header_channel, header_size, _, _, size = header
            body_at = header_at + header_size + 8
            body_start = _FRAME_START.unpack_from(data, body_at)
        except struct.error:
            return None
        end: int = body_at + size + 8
        channel = self._channels.get(channel_number)
        is_whole = body_start == (spec.FRAME_BODY, channel_number, size) and end <= len(data)
        if not is_whole or (kind, header_channel) != (spec.FRAME_HEADER, channel_number):
            return None

        tag_at = at + 12 + data[at + 11]
        # The route is all of the method but the two fields that differ for each delivery.
        route_key = data[at + 11 : tag_at] + data[tag_at + _DELIVERY_TAG.size : header_at]
        if (route := self._routes.get(route_key)) is None:
            if len(self._routes) == _MOST_ROUTES:
                self._routes.clear()
            method = spec.Basic.Deliver().decode(data[at + 11 : header_at - 1])
            route = method.consumer_tag, method.exchange, method.routing_key
            self._routes[route_key] = route
        if channel is None or not channel.is_open or route[0] not in channel._consumers:
            return None

        packed = data[header_at + _CONTENT_HEADER.size : body_at - 1]
        if packed != self._last_properties[0]:
            try:
                self._last_properties = packed, pika.BasicProperties().decode(packed)
            except Exception:
                return None
        delivered: Any = Deliver(*_DELIVERY_TAG.unpack_from(data, tag_at), *route)
        channel._consumers[route[0]](
            channel, delivered, self._last_properties[1], data[body_at + 7 : end - 1]
        )
        return end


def _is_readable(sock: socket.socket, seconds: float) -> bool:
    poll = select.poll()
    try:
        poll.register(sock, select.POLLIN)
    except ValueError:  # It is closed, which the next call on it says.
        return True
    return bool(poll.poll(seconds * 1000))


def ack_frame(channel_number: int, tag: int, *, multiple: bool) -> bytes:
    payload = spec.Basic.Ack.INDEX, tag, multiple
    return _ACK.pack(spec.FRAME_METHOD, channel_number, _ACK.size - 8, *payload, spec.FRAME_END)


class FrameWriter:
    """Publishes on one channel, which must be open."""

    def __init__(self, channel: Any) -> None:
        self._connection = channel.connection
        self._channel_number: int = channel.channel_number
        self._route: object = None
        self._properties: object = None
        self._method_frame = self._packed_properties = b""

    def send(self, messages: Iterable[Message]) -> None:
        """Publishes all the messages in one write, or none if one cannot be encoded."""
        if data := self.encode(messages):
            self._connection.send_at_once(data)

    def encode(self, messages: Iterable[Message]) -> bytes:
        channel_number = self._channel_number
        largest_part = self._connection.params.frame_max - 8
        pieces: list[bytes] = []
        for message in messages:
            route: Any = message.exchange, message.routing_key, not message.best_effort
            if route != self._route:
                publish = spec.Basic.Publish(0, *route)
                self._method_frame = frame.Method(channel_number, publish).marshal()
                self._route = route
            # Types are compared too, since 1 equals True but is encoded differently. Nested values
            # would escape that check, so they are always encoded; only foreign headers have them.
            header_types = [*map(type, (message.properties.get("headers") or {}).values())]
            if (
                (message.properties, header_types) != self._properties
                or dict in header_types
                or list in header_types
            ):
                self._packed_properties = (
                    b"".join(pika.BasicProperties(**message.properties).encode()) + _FRAME_END
                )
                self._properties = message.properties, header_types
            body = message.body
            # Class, weight and body size take 12 bytes, and the end byte does not count.
            size = len(self._packed_properties) + 11
            header = _CONTENT_HEADER.pack(
                spec.FRAME_HEADER, channel_number, size, spec.Basic.INDEX, 0, len(body)
            )
            pieces += (self._method_frame, header, self._packed_properties)
            for start in range(0, len(body), largest_part):
                part = body[start : start + largest_part]
                pieces += (
                    _FRAME_START.pack(spec.FRAME_BODY, channel_number, len(part)),
                    part,
                    _FRAME_END,
                )
        return b"".join(pieces)
