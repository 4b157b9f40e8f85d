"""What servers on one PostgreSQL database tell each other. Losing any of it only costs time."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec

from broker_sched.amqp.connection import Channel
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.publisher import Publisher
from broker_sched.amqp.topology import Names
from broker_sched.loops import BackgroundTasks, wait_for
from broker_sched.model import codec
from broker_sched.protocol.message import ALWAYS_FITS, Message
from broker_sched.store.sql import chunks

_MOST_UNCONFIRMED = 100
_MOST_CHARACTERS = ALWAYS_FITS // 6
"""Of the ids in one message. A character takes up to six bytes in JSON."""


class _PeerMessage(msgspec.Struct, omit_defaults=True):
    """Names jobs and runs that have ended, asks all trackers to flush, or says that one has."""

    sender: str
    ended: Sequence[str] = ()
    ask: str | None = None
    answer: str | None = None


_read_message = msgspec.json.Decoder(_PeerMessage).decode


class Peers:
    def __init__(
        self,
        *,
        channel: Channel,
        names: Names,
        publisher: Publisher,
        on_finished: Callable[[Sequence[str]], None],
        flush_tracker: Callable[[], Awaitable[None]],
    ) -> None:
        self._name = secrets.token_hex(8)
        self._channel = channel
        self._names = names
        self._publisher = publisher
        self._on_finished = on_finished
        self._flush_tracker = flush_tracker
        self._tasks = BackgroundTasks()
        self._questions: dict[str, tuple[set[str], asyncio.Event]] = {}

    async def run(self) -> None:
        channel = self._channel
        arguments = {"x-queue-type": "classic", "x-max-length": 1000}
        queue = f"{self._names.peers}.{self._name}"
        try:
            await channel.call(
                channel.pika.queue_declare, queue, exclusive=True, arguments=arguments
            )
            await channel.call(channel.pika.queue_bind, queue, self._names.peers)
            await channel.call(channel.pika.basic_consume, queue, self._on_message, auto_ack=True)
            await channel.until_lost()
        finally:
            await self._tasks.cancel()

    def announce_finished(self, ids: Sequence[str]) -> None:
        if len(self._tasks) < _MOST_UNCONFIRMED:
            size = _MOST_CHARACTERS // (max(map(len, ids), default=0) + 10)
            for chunk in chunks(ids, size):
                self._tasks.start(self._broadcast(_PeerMessage(self._name, chunk)))

    async def flush_others(self) -> int:
        """Waits, for any time, until the other trackers have committed what they hold.

        Returns how many did. One that went away meanwhile has not.
        """
        question = secrets.token_hex(8)
        answered, has_new_answer = self._questions[question] = set[str](), asyncio.Event()
        try:
            while len(answered) < (others := await self.count_others()):
                await self._broadcast(_PeerMessage(self._name, ask=question))
                while len(answered) < others and await wait_for(has_new_answer, 1):
                    has_new_answer.clear()
        finally:
            del self._questions[question]
        return len(answered)

    async def count_others(self) -> int:
        """Counts the other servers by their consumers of requests, since each has exactly one."""
        declare = self._channel.pika.queue_declare
        found = await self._channel.call(declare, self._names.control, passive=True)
        return int(found.consumer_count) - 1

    def _on_message(self, *delivery: Any) -> None:
        try:
            message = _read_message(delivery[-1])
        except (ValueError, RecursionError):
            return
        if message.sender == self._name:
            return
        self._on_finished(message.ended)
        if message.ask is not None:
            self._tasks.start(self._answer(message.ask))
        if waiting := self._questions.get(message.answer or ""):
            answered, has_new_answer = waiting
            answered.add(message.sender)
            has_new_answer.set()

    async def _answer(self, question: str) -> None:
        with contextlib.suppress(ConnectionLost):  # The asker then no longer counts this server.
            await self._flush_tracker()
            await self._broadcast(_PeerMessage(self._name, answer=question))

    async def _broadcast(self, message: _PeerMessage) -> None:
        await self._publisher.send(
            [Message(self._names.peers, "", codec.encode(message), {}, best_effort=True)]
        )
