"""Publishing that goes on, across lost connections, until the broker has confirmed."""

import asyncio
import logging
from typing import Any

from pika.spec import Basic

from broker_sched.amqp import errors
from broker_sched.amqp.connection import ChannelSession, Prepare, set_if_pending
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.framing import FrameWriter
from broker_sched.amqp.reconnector import Reconnector
from broker_sched.protocol.message import Message
from broker_sched.settings import Settings

log = logging.getLogger(__name__)


class Batch:
    """Messages that are published together. Each leaves `unconfirmed` when the broker has it."""

    def __init__(self, messages: list[Message]) -> None:
        self.unconfirmed = dict(enumerate(messages))


class _SentBatch:
    """One sending of a batch, which waits for the broker's ack or nack of each message."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.unanswered = len(batch.unconfirmed)
        self.answered: asyncio.Future[ConnectionLost | None] = (
            asyncio.get_running_loop().create_future()
        )


class PublishingSession(ChannelSession):
    """A channel that publishes with confirms. Many batches can wait for theirs at once."""

    async def _start(self) -> None:
        self._pending: dict[int, tuple[_SentBatch, int]] = {}
        self._writer = FrameWriter(self.channel.pika)
        self._last_tag = 0
        self._answered_up_to = 0
        self.channel.pika.add_on_return_callback(self._on_return)
        self.channel.closed.add_done_callback(self._on_closed)
        await self.channel.call(self.channel.pika.confirm_delivery, self._on_confirm)

    async def publish(self, batch: Batch) -> None:
        """Publishes a batch, and returns when the broker has acked or nacked every message."""
        self.channel.check_open()
        sent = _SentBatch(batch)
        self._writer.send(batch.unconfirmed.values())
        for index in batch.unconfirmed:
            self._last_tag += 1
            self._pending[self._last_tag] = sent, index
        if lost := await sent.answered:
            raise lost

    def _on_confirm(self, frame: Any) -> None:
        if self.channel.closed.done():
            return
        answer = frame.method
        last = answer.delivery_tag
        first = self._answered_up_to + 1 if answer.multiple else last
        if first == self._answered_up_to + 1:
            self._answered_up_to = last
        for tag in range(first, last + 1):
            if entry := self._pending.pop(tag, None):
                sent, index = entry
                unconfirmed = sent.batch.unconfirmed
                if isinstance(answer, Basic.Ack) or unconfirmed[index].best_effort:
                    del unconfirmed[index]
                sent.unanswered -= 1
                if not sent.unanswered:
                    set_if_pending(sent.answered, None)

    def _on_return(self, _: object, method: Any, *__: object) -> None:
        # The broker goes on to confirm a message that it could not route, so the channel must
        # fail first. Reconnecting declares the missing queue or binding again.
        self.channel.fail(ConnectionLost(f"no queue is bound to {method.exchange}"))

    def _on_closed(self, closed: asyncio.Future[ConnectionLost]) -> None:
        for sent, _ in self._pending.values():
            set_if_pending(sent.answered, closed.result())
        self._pending.clear()


class Publisher:
    """Publishes until the broker confirms, however long that takes.

    Workers and servers use it: unlike a client, they have no deadline and no caller to raise to.
    """

    def __init__(self, settings: Settings, name: str, prepare: Prepare) -> None:
        self.reconnector = Reconnector(
            settings,
            name,
            lambda url: PublishingSession.open(url, name, prepare),
            keeps_trying=True,
        )

    async def send(self, messages: list[Message]) -> None:
        batch = Batch(messages)
        pause = 0.05
        while batch.unconfirmed:
            try:
                await (await self.reconnector.get()).publish(batch)
                problem = "a queue refused it"
            except ConnectionLost as lost:
                problem = str(lost)
                if lost.code == errors.ACCESS_REFUSED:
                    # A reply that we may not send must not hold up the job's record.
                    batch.unconfirmed = {
                        index: message
                        for index, message in batch.unconfirmed.items()
                        if not message.best_effort
                    }
            if batch.unconfirmed:
                log.warning("a publish was not confirmed (%s); trying again", problem)
                await asyncio.sleep(pause)
                pause = min(pause * 2, 3)
