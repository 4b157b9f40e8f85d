"""Acknowledging many deliveries with few frames."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from broker_sched.amqp.connection import Channel

T = TypeVar("T")


class Acks(Generic[T]):
    """The unsettled deliveries of one channel. A tag means nothing on any other."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.unsettled: dict[int, T] = {}
        """By tag, which is the order of arrival."""
        self._held: list[int] | None = None

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Meanwhile the consumers get no new credit."""
        held = self._held = []
        try:
            yield
        finally:
            self._held = None
            self.ack(held)

    def ack(self, tags: Iterable[int]) -> None:
        if self._held is not None:
            self._held += tags
            return
        settled = sorted(tags)
        for tag in settled:
            del self.unsettled[tag]
        if not settled or not self.channel.is_open:
            return
        # `multiple` covers every earlier tag, so it stops short of the oldest unsettled one.
        oldest = next(iter(self.unsettled), settled[-1] + 1)
        covered = [tag for tag in settled if tag < oldest]
        if covered:
            self.channel.pika.basic_ack(covered[-1], multiple=True)
        for tag in settled[len(covered) :]:
            self.channel.pika.basic_ack(tag)

    def reject(self, tag: int) -> None:
        del self.unsettled[tag]
        if self.channel.is_open:
            self.channel.pika.basic_reject(tag, requeue=False)
