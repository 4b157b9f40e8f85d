"""Follows the stream of notices, and remembers what is cancelled, paused or has run alone."""

import asyncio
import hashlib
import math
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import msgspec

from broker_sched.amqp.connection import Channel
from broker_sched.amqp.publisher import Publisher
from broker_sched.loops import first_of
from broker_sched.model import codec
from broker_sched.protocol.fleet import Pause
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
_PAUSE_GRACE_SECONDS = 30
"""How long a pause outlasts a stream that has lost it, so that a server can announce it again."""
_DIGESTED_HEADERS = (
    "generation",
    "attempt",
    "restarts",
    "suspect",
    "unknown_ms",
    "admitted",
    "granted",
    "tick_ms",
    "ready_ms",
    "run",
    "links",
)
_decode = msgspec.json.Decoder(Notices).decode


class NoticeFollower:
    """What this worker knows from the notices. It calls `on_change` when that has grown."""

    def __init__(self, stream: str, publisher: Publisher, on_change: Callable[[], None]) -> None:
        self.paused_queues: set[str] = set()
        self._stream = stream
        self._publisher = publisher
        self._on_change = on_change
        self._queue_versions: dict[str, int] = {}
        self._unconfirmed_pauses_end_at: float | None = None
        self._known: OrderedDict[tuple[str, str], tuple[int, float]] = OrderedDict()
        """The highest version of each notice, and when it was last made. The oldest is first."""

    def has_cancelled(self, delivery: Delivery) -> bool:
        """Whether a notice cancels this generation of the job, or of its run."""
        if not self._known:
            return False
        return any(
            key in self._known and self._known[key][0] >= delivery.job_headers.generation
            for key in ((JOB, delivery.id), (RUN, delivery.job_headers.run))
        )

    def pauses_of(self, queues: list[str]) -> list[Pause]:
        return [
            Pause(queue, self._queue_versions[queue], queue in self.paused_queues)
            for queue in queues
            if queue in self._queue_versions
        ]

    def forget_old(self) -> None:
        """Forgets the notices that no server has repeated for an hour, and unconfirmed pauses."""
        while self._known and next(iter(self._known.values()))[1] < time.time() - KEPT_SECONDS:
            self._known.popitem(last=False)
        if time.monotonic() > (self._unconfirmed_pauses_end_at or math.inf):
            self._unconfirmed_pauses_end_at = None
            self.paused_queues.intersection_update(self._queue_versions)
            self._on_change()

    async def announce_runs_alone(self, delivery: Delivery) -> None:
        """Tells all workers that this job is about to run alone."""
        await self._publish(Notice(ALONE, _digest(delivery)))

    def ran_alone(self, redelivery: Delivery) -> bool:
        """Whether a worker announced that it would run this very message alone."""
        return (ALONE, _digest(redelivery)) in self._known

    async def follow(self, channel: Channel) -> None:
        """Subscribes to the stream, and returns once it has read all that was there.

        A stream's message count lags, so it publishes a marker and reads up to that.
        """
        marker = Notice(MARKER, secrets.token_hex(8))
        caught_up = asyncio.Event()
        self._queue_versions.clear()

        def on_message(_: object, method: Any, __: object, body: bytes) -> None:
            # Acknowledge at once, or the message would run into the broker's consumer timeout.
            channel.pika.basic_ack(method.delivery_tag)
            try:
                batch = _decode(body)
            except (ValueError, RecursionError):
                return
            if marker in batch.notices:
                caught_up.set()
                return
            applied = [self._apply(notice, batch.made_at) for notice in batch.notices]
            if any(applied) and caught_up.is_set():
                self._on_change()

        async def catch_up() -> None:
            await self._publish(marker)
            await caught_up.wait()

        await channel.consume(self._stream, on_message, _PREFETCH, {"x-stream-offset": "first"})
        await first_of(catch_up(), channel.until_lost())
        if self.paused_queues - self._queue_versions.keys():
            self._unconfirmed_pauses_end_at = time.monotonic() + _PAUSE_GRACE_SECONDS
        self.forget_old()
        self._on_change()

    async def _publish(self, notice: Notice) -> None:
        await self._publisher.send([persistent(self._stream, "", codec.encode(Notices([notice])))])

    def _apply(self, notice: Notice, made_at: float | None) -> bool:
        """Remembers a notice. Returns False if it is outdated or of no concern to a worker."""
        if notice.kind == QUEUE and notice.version > self._queue_versions.get(notice.name, 0):
            self._queue_versions[notice.name] = notice.version
            if notice.is_on:
                self.paused_queues.add(notice.name)
            else:
                self.paused_queues.discard(notice.name)
            return True
        if notice.kind not in (JOB, RUN, ALONE) or not notice.name:
            return False
        key = (notice.kind, notice.name)
        version, _ = self._known.pop(key, (0, 0))
        self._known[key] = max(notice.version, version), min(made_at or math.inf, time.time())
        return True


def _digest(delivery: Delivery) -> str:
    """Names a message in an `alone` notice. Workers of every release must compute the same."""
    body, headers, *properties = delivery.fingerprint
    fields = ", ".join(f"{name}={getattr(headers, name)!r}" for name in _DIGESTED_HEADERS)
    text = f"({body!r}, Marks({fields}), {', '.join(map(repr, properties))})"
    return hashlib.sha256(text.encode()).hexdigest()
