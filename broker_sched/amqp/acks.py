"""Acknowledging many deliveries with few frames."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from broker_sched.amqp.connection import Channel
from broker_sched.amqp.framing import ack_frame

T = TypeVar("T")


class Acks(Generic[T]):
    """Tracks and acknowledges the deliveries of one channel. A tag is valid on no other."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.unsettled: dict[int, T] = {}
        """The deliveries that are not acknowledged yet, by tag, in the order of arrival."""
        self._deferred: list[int] | None = None

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Puts off acks until the block ends, so that they free no prefetch in the meantime."""
        tags = self._deferred = []
        try:
            yield
        finally:
            self._deferred = None
            self.ack(tags)

    def ack(self, tags: Iterable[int]) -> None:
        if self._deferred is not None:
            self._deferred += tags
            return
        settled = sorted(tags)
        for tag in settled:
            del self.unsettled[tag]
        if not settled or not self.channel.is_open:
            return
        # `multiple` covers every earlier tag, so it stops short of the oldest unsettled one.
        oldest = next(iter(self.unsettled), settled[-1] + 1)
        covered = [tag for tag in settled if tag < oldest]
        channel: Any = self.channel.pika
        frames = [ack_frame(channel.channel_number, tag, multiple=True) for tag in covered[-1:]]
        for tag in settled[len(covered) :]:
            frames.append(ack_frame(channel.channel_number, tag, multiple=False))
        channel.connection.send_at_once(b"".join(frames))

    def reject(self, tag: int) -> None:
        del self.unsettled[tag]
        if self.channel.is_open:
            self.channel.pika.basic_reject(tag, requeue=False)
