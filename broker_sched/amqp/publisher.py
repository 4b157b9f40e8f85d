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


class MessageRefused(Exception):
    """The broker closed the channel over one of these messages, which may be too large for it."""

    def __init__(self, cause: str, unconfirmed: list[Message]) -> None:
        super().__init__(cause)
        self.unconfirmed = unconfirmed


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
        self._waiting = 0
        self._last_problem: str | None = None

    @property
    def problem(self) -> str | None:
        """Why a publish is waiting, or None if none is."""
        if not self._waiting:
            return None
        session = self.reconnector.current
        if session is None or not session.is_open:
            return f"no connection to the broker: {self._last_problem or 'it does not answer'}"
        if session.connection.blocked:
            return errors.ALARM
        return self._last_problem or "the broker does not confirm"

    async def send(self, messages: list[Message]) -> None:
        """Returns once the broker has confirmed every message."""
        await self._publish(Batch(messages), insists=True)

    async def offer(self, messages: list[Message]) -> list[Message]:
        """Like `send`, but returns what a queue refuses, or raises `MessageRefused`."""
        batch = Batch(messages)
        await self._publish(batch, insists=False)
        return list(batch.unconfirmed.values())

    async def _publish(self, batch: Batch, *, insists: bool) -> None:
        pause = 0.05
        self._waiting += 1
        try:
            while batch.unconfirmed:
                problem = await self._try_once(batch, insists=insists)
                if problem is None or not batch.unconfirmed:
                    break
                self._last_problem = problem
                log.warning("a publish was not confirmed (%s); trying again", problem)
                await asyncio.sleep(pause)
                pause = min(pause * 2, 3)
            self._last_problem = None
        finally:
            self._waiting -= 1

    async def _try_once(self, batch: Batch, *, insists: bool) -> str | None:
        """Returns why the batch must be tried again, if any of it is unconfirmed."""
        try:
            await (await self.reconnector.get()).publish(batch)
        except ConnectionLost as lost:
            if lost.code == errors.PRECONDITION_FAILED and not insists:
                raise MessageRefused(str(lost), list(batch.unconfirmed.values())) from None
            if lost.code in (errors.ACCESS_REFUSED, errors.PRECONDITION_FAILED):
                # A reply that we cannot send must not hold up the job's record.
                batch.unconfirmed = {
                    index: message
                    for index, message in batch.unconfirmed.items()
                    if not message.best_effort
                }
            return str(lost)
        return "a queue refused it" if insists else None
