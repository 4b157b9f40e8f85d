"""Follows the stream of notices."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Callable
from typing import Any

import msgspec

from broker_sched.amqp.connection import Channel
from broker_sched.amqp.publisher import Publisher
from broker_sched.loops import first_of
from broker_sched.model import codec
from broker_sched.protocol.message import persistent
from broker_sched.protocol.notices import (
    ALONE,
    JOB,
    KEPT_SECONDS,
    MARKER,
    QUEUE,
    RUN,
    Notice,
    Notices,
)
from broker_sched.worker.delivery import Delivery

_PREFETCH = 500
_read = msgspec.json.Decoder(Notices).decode


class NoticeFollower:
    def __init__(self, stream: str, publisher: Publisher, on_change: Callable[[], None]) -> None:
        self._publisher = publisher
        self.paused: set[str] = set()
        self._stream = stream
        self._on_change = on_change
        self._queue_versions: dict[str, int] = {}
        # Two generations, so that old notices are forgotten with no timer for each.
        self._known: dict[tuple[str, str], int] = {}
        self._older: dict[tuple[str, str], int] = {}
        self._turned_at = time.monotonic()

    def has_cancelled(self, delivery: Delivery) -> bool:
        if not self._known and not self._older:
            return False
        return any(
            known.get(name, 0) >= delivery.job_headers.generation
            for known in (self._known, self._older)
            for name in ((JOB, delivery.id), (RUN, delivery.job_headers.run))
        )

    async def tell_runs_alone(self, delivery: Delivery) -> None:
        await self._append(Notice(ALONE, _digest(delivery)))

    def ran_alone(self, redelivery: Delivery) -> bool:
        name = ALONE, _digest(redelivery)
        return name in self._known or name in self._older

    async def follow(self, channel: Channel) -> None:
        """Returns once it has read all that was there. A stream's count lags, hence a marker."""
        marker, seen = Notice(MARKER, secrets.token_hex(8)), asyncio.Event()
        self.paused.clear()
        self._queue_versions.clear()

        def on_message(_: object, method: Any, __: object, body: bytes) -> None:
            # At once: one that stayed unacknowledged would run into the consumer timeout.
            channel.pika.basic_ack(method.delivery_tag)
            try:
                notices = _read(body).notices
            except (ValueError, RecursionError):
                return
            if marker in notices:
                seen.set()
            elif sum(map(self._apply, notices)) and seen.is_set():
                self._on_change()

        async def mark() -> None:
            await self._append(marker)
            await seen.wait()

        await channel.consume(self._stream, on_message, _PREFETCH, {"x-stream-offset": "first"})
        await first_of(mark(), channel.until_lost())
        self._on_change()

    async def _append(self, notice: Notice) -> None:
        await self._publisher.send([persistent(self._stream, "", codec.encode(Notices([notice])))])

    def _apply(self, notice: Notice) -> bool:
        if notice.kind == QUEUE and notice.version > self._queue_versions.get(notice.name, 0):
            self._queue_versions[notice.name] = notice.version
            (self.paused.add if notice.is_on else self.paused.discard)(notice.name)
            return True
        if notice.kind not in (JOB, RUN, ALONE) or not notice.name:
            return False
        if time.monotonic() > self._turned_at + 24 * KEPT_SECONDS:
            self._older, self._known, self._turned_at = self._known, {}, time.monotonic()
        name = notice.kind, notice.name
        self._known[name] = max(notice.version, self._known.get(name, 0))
        return True


def _digest(delivery: Delivery) -> str:
    return hashlib.sha256(repr(delivery.fingerprint).encode()).hexdigest()
