"""Follows the notices, and remembers what is cancelled, paused or has run alone."""

import asyncio
import hashlib
import logging
import math
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec

from broker_sched.amqp.connection import Channel, Connection, OnMessage
from broker_sched.amqp.publisher import Publisher
from broker_sched.loops import first_of, wait_for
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
    STRETCH,
    Notice,
    Notices,
)
from broker_sched.worker.delivery import Delivery
from broker_sched.worker.heartbeat import HeartbeatSender

log = logging.getLogger("broker_sched.worker")

_OFFSET = "x-stream-offset"
_RENEW_SECONDS = 15
_PREFETCH = 500
_ANSWER_SECONDS = 3
"""With no stream, how long a worker waits for a server to repeat the notices."""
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

    def __init__(
        self,
        name: str,
        publisher: Publisher,
        on_change: Callable[[], None],
        max_unacked: int = _PREFETCH,
    ) -> None:
        """`name` is that of the exchange, and of the stream behind it."""
        self.paused_queues: set[str] = set()
        self._name = name
        self._has_stream = True
        self._next_offset = 0
        self._prefetch = min(_PREFETCH, max_unacked)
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

    def about_stretch(self, stretch_id: str) -> int:
        """The highest version of the notices to a stretch, or 0."""
        return self._known.get((STRETCH, stretch_id), (0, 0))[0]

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
        """Whether a worker announced that it would run this very message alone.

        With no stream, a worker that has just replaced a dead one cannot know, and assumes so.
        """
        return not self._has_stream or (ALONE, _digest(redelivery)) in self._known

    async def follow_stream(self, channel: Channel) -> None:
        """Subscribes to the stream, and returns once it has read all that was there.

        A stream's message count lags, so it publishes a marker and reads up to that.
        """
        marker = Notice(MARKER, secrets.token_hex(8))
        caught_up = await self._consume(channel, self._name, marker, {_OFFSET: "first"})

        async def catch_up() -> None:
            await self._publish(marker)
            await caught_up.wait()

        await first_of(catch_up(), channel.until_lost())

    async def keep_following(self, connection: Connection, channel: Channel) -> NoReturn:
        """Raises `ConnectionLost` once notices can no longer come.

        After a partition a node starts its replica of the stream anew, and that replica's consumers
        get nothing more, with no word of it. So the subscription is renewed all the time.
        """
        while True:
            await asyncio.wait([channel.closed], timeout=_RENEW_SECONDS)
            channel.check_open()
            if self._has_stream:
                # A cancel would have pika reject what is on its way, which a stream refuses.
                channel.pika.close()
                await asyncio.wait([channel.closed])
                channel = await connection.channel()
                offset = {_OFFSET: self._next_offset}
                await channel.consume(self._name, self._on_message, self._prefetch, offset)

    async def follow_without_stream(self, channel: Channel, heartbeat: HeartbeatSender) -> None:
        """Binds a queue of its own for new notices, and asks a server to repeat the old ones.

        If none answers it returns all the same, since jobs must run with every server down.
        """
        self._has_stream = False
        marker = Notice(MARKER, secrets.token_hex(8))
        queue, arguments = f"{self._name}.{marker.name}", {"x-queue-type": "classic"}
        await channel.call(channel.pika.queue_declare, queue, exclusive=True, arguments=arguments)
        await channel.call(channel.pika.queue_bind, queue, self._name)
        caught_up = await self._consume(
            channel, queue, marker, on_marker=lambda: heartbeat.ask_for_notices(None)
        )
        heartbeat.ask_for_notices(marker.name)
        await heartbeat.send()
        if not await wait_for(caught_up, _ANSWER_SECONDS):
            log.warning("no server has answered, so earlier cancels and pauses are not known yet")
            self._on_change()

    async def _consume(
        self,
        channel: Channel,
        queue: str,
        marker: Notice,
        arguments: dict[str, Any] | None = None,
        on_marker: Callable[[], None] = lambda: None,
    ) -> asyncio.Event:
        """Returns an event that is set once the marker has come."""
        caught_up = asyncio.Event()
        self._queue_versions.clear()
        self._unconfirmed_pauses_end_at = None

        def on_message(source: Any, method: Any, properties: Any, body: bytes) -> None:
            # Acknowledge at once, or the message would run into the broker's consumer timeout.
            source.basic_ack(method.delivery_tag)
            if isinstance(offset := (properties.headers or {}).get(_OFFSET), int):
                self._next_offset = offset + 1
            try:
                batch = _decode(body)
            except (ValueError, RecursionError):
                return
            if marker in batch.notices:
                caught_up.set()
                on_marker()
                self._on_caught_up()
                return
            applied = [self._apply(notice, batch.made_at) for notice in batch.notices]
            # A stream has pauses that were lifted long ago, and a queue has none.
            if any(applied) and (caught_up.is_set() or not self._has_stream):
                self._on_change()

        self._on_message: OnMessage = on_message
        await channel.consume(queue, on_message, self._prefetch, arguments)
        return caught_up

    def _on_caught_up(self) -> None:
        if self.paused_queues - self._queue_versions.keys():
            self._unconfirmed_pauses_end_at = time.monotonic() + _PAUSE_GRACE_SECONDS
        self.forget_old()
        self._on_change()

    async def _publish(self, notice: Notice) -> None:
        await self._publisher.send([persistent(self._name, "", codec.encode(Notices([notice])))])

    def _apply(self, notice: Notice, made_at: float | None) -> bool:
        """Remembers a notice. Returns False if it is outdated or of no concern to a worker."""
        if notice.kind == QUEUE and notice.version > self._queue_versions.get(notice.name, 0):
            self._queue_versions[notice.name] = notice.version
            if notice.is_on:
                self.paused_queues.add(notice.name)
            else:
                self.paused_queues.discard(notice.name)
            return True
        if notice.kind not in (JOB, RUN, ALONE, STRETCH) or not notice.name:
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
