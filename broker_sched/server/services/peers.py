"""What servers on one PostgreSQL database tell each other. Losing any of it only costs time."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec

from broker_sched.amqp.connection import Channel
from broker_sched.amqp.publisher import Publisher
from broker_sched.amqp.topology import Names
from broker_sched.loops import BackgroundTasks, wait_for
from broker_sched.model import codec
from broker_sched.protocol.message import Message
from broker_sched.store.sql import chunks

_MOST_UNCONFIRMED = 100


class _Word(msgspec.Struct, omit_defaults=True):
    sender: str
    ended: Sequence[str] = ()
    ask: str | None = None
    answer: str | None = None


_read_word = msgspec.json.Decoder(_Word).decode


class Peers:
    def __init__(
        self,
        channel: Channel,
        names: Names,
        publisher: Publisher,
        on_ended: Callable[[Sequence[str]], None],
        caught_up_here: Callable[[], Awaitable[None]],
    ) -> None:
        self._name = secrets.token_hex(8)
        self._channel = channel
        self._names = names
        self._publisher = publisher
        self._on_ended = on_ended
        self._caught_up_here = caught_up_here
        self._chores = BackgroundTasks()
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
            await channel.call(channel.pika.basic_consume, queue, self._on_word, auto_ack=True)
            await channel.until_lost()
        finally:
            await self._chores.cancel()

    def tell_ended(self, ids: Sequence[str]) -> None:
        if len(self._chores) < _MOST_UNCONFIRMED:
            for chunk in chunks(ids, 10_000):
                self._chores.start(self._say(_Word(self._name, chunk)))

    async def caught_up(self) -> None:
        """Returns once every other tracker has committed what it holds. A frozen one delays it."""
        question = secrets.token_hex(8)
        answered, news = self._questions[question] = set[str](), asyncio.Event()
        try:
            while len(answered) < (others := await self._count_others()):
                await self._say(_Word(self._name, ask=question))
                while len(answered) < others and await wait_for(news, 1):
                    news.clear()
        finally:
            del self._questions[question]

    async def _count_others(self) -> int:
        """Each server has one consumer of requests. The tracker's number varies."""
        declare = self._channel.pika.queue_declare
        found = await self._channel.call(declare, self._names.control, passive=True)
        return int(found.consumer_count) - 1

    def _on_word(self, *delivery: Any) -> None:
        try:
            word = _read_word(delivery[-1])
        except (ValueError, RecursionError):
            return
        if word.sender == self._name:
            return
        self._on_ended(word.ended)
        if word.ask is not None:
            self._chores.start(self._answer(word.ask))
        if waiting := self._questions.get(word.answer or ""):
            waiting[0].add(word.sender)
            waiting[1].set()

    async def _answer(self, question: str) -> None:
        await self._caught_up_here()
        await self._say(_Word(self._name, answer=question))

    async def _say(self, word: _Word) -> None:
        await self._publisher.send([Message(self._names.peers, "", codec.encode(word), {}, True)])
