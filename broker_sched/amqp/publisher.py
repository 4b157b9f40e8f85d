"""Publishing that goes on, across lost connections, until the broker has confirmed."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from typing import Any, Self

from pika.spec import Basic

from broker_sched.amqp import errors
from broker_sched.amqp.connection import Channel, ChannelSession, Prepare, set_if_pending
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.framing import ONE_WRITE, FrameWriter
from broker_sched.amqp.reconnector import Reconnector
from broker_sched.amqp.sizes import Batch, SizeGuard, TooLarge
from broker_sched.protocol.message import Message
from broker_sched.settings import Settings

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 5
_LOOKS = 5
"""After the first look. So a confirm gets 30 s."""


class MessageRefused(Exception):
    """The broker will never take one of these messages, for example because it is too large."""

    def __init__(self, cause: str, unconfirmed: list[Message]) -> None:
        super().__init__(cause)
        self.unconfirmed = unconfirmed


class SentBatch:
    """One sending of a batch, which waits for the broker's ack or nack of each message."""

    def __init__(self, batch: Batch, loop: asyncio.AbstractEventLoop) -> None:
        self.batch = batch
        self.unanswered = len(batch.unconfirmed)
        self.answered: asyncio.Future[ConnectionLost | None] = loop.create_future()

    async def until_answered(self) -> None:
        if lost := await self.answered:
            raise lost


class _ConfirmingChannel:
    """A channel that publishes with confirms. Many batches can wait for theirs at once."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._pending: dict[int, tuple[SentBatch, int]] = {}
        self._loop = asyncio.get_running_loop()
        self._writer = FrameWriter(channel.pika)
        self._last_tag = 0
        self._answered_up_to = 0

    async def start(self) -> Self:
        self.channel.pika.add_on_return_callback(self._on_return)
        self.channel.closed.add_done_callback(self.fail_pending)
        await self.channel.call(self.channel.pika.confirm_delivery, self._on_confirm)
        return self

    async def publish(self, batch: Batch) -> None:
        """Publishes a batch, and returns when the broker has acked or nacked every message."""
        self.channel.check_open()
        self._writer.send(batch.unconfirmed.values())
        await self._expect_answers(batch).until_answered()

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def publish_blocking(self, message: Message, seconds: float) -> SentBatch | None:
        """Publishes on a connection that the loop does not read, and waits a moment for the ack.

        Returns None if the broker gets nothing of the message.
        """
        connection: Any = self.channel.pika.connection
        if self._pending or not self.channel.is_open or len(message.body) > ONE_WRITE:
            return None
        if not connection.send_whole(self._writer.encode([message])):
            return None
        sent = self._expect_answers(Batch([message]))
        if connection.take_ack(self.channel.pika.channel_number, self._last_tag, seconds):
            self._on_answer(self._last_tag, is_multiple=False, is_ack=True)
        return sent

    def _expect_answers(self, batch: Batch) -> SentBatch:
        sent = SentBatch(batch, self._loop)
        for index in batch.unconfirmed:
            self._last_tag += 1
            self._pending[self._last_tag] = sent, index
        return sent

    def _on_confirm(self, frame: Any) -> None:
        answer = frame.method
        is_ack = isinstance(answer, Basic.Ack)
        self._on_answer(answer.delivery_tag, is_multiple=answer.multiple, is_ack=is_ack)

    def _on_answer(self, last: int, *, is_multiple: bool, is_ack: bool) -> None:
        if self.channel.closed.done():
            return
        first = self._answered_up_to + 1 if is_multiple else last
        if first == self._answered_up_to + 1:
            self._answered_up_to = last
        for tag in range(first, last + 1):
            if entry := self._pending.pop(tag, None):
                sent, index = entry
                unconfirmed = sent.batch.unconfirmed
                if is_ack or unconfirmed[index].best_effort:
                    del unconfirmed[index]
                sent.unanswered -= 1
                if not sent.unanswered:
                    set_if_pending(sent.answered, None)

    def _on_return(self, _: object, method: Any, *__: object) -> None:
        # The broker goes on to confirm a message that it could not route, so the channel must
        # fail first. Reconnecting declares the missing queue or binding again.
        self.channel.fail(ConnectionLost(f"no queue is bound to {method.exchange}"))

    def fail_pending(self, closed: asyncio.Future[ConnectionLost]) -> None:
        while self._pending:
            _, (sent, _) = self._pending.popitem()
            set_if_pending(sent.answered, closed.result())


class PublishingSession(ChannelSession):
    """A connection that publishes with confirms."""

    async def _start(self) -> None:
        self._confirming = await _ConfirmingChannel(self.channel).start()
        self._sizes = SizeGuard(self._confirming.publish, self._publish_apart)

    async def publish(self, batch: Batch) -> None:
        """Returns when the broker has acked or nacked every message, or raises `TooLarge`."""
        await self._sizes.publish(batch)

    def abort(self) -> None:
        """Gives the connection up without waiting for the broker."""
        self.channel.fail(ConnectionLost("the broker stopped answering"))
        self.connection.abort()

    async def _publish_apart(self, batch: Batch) -> None:
        channel = await self.connection.channel()
        try:
            await (await _ConfirmingChannel(channel).start()).publish(batch)
        except ConnectionLost as lost:
            if lost.code != errors.PRECONDITION_FAILED:  # Reconnecting declares what is missing.
                self.channel.fail(lost)
            raise
        finally:
            if channel.pika.is_open:
                channel.pika.close()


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
        """Returns once the broker has confirmed every message. Raises `TooLarge`."""
        await self._publish(Batch(messages), insists=True)

    async def send_what_fits(self, messages: list[Message]) -> list[Message]:
        """Like `send`, but returns the messages that are too large, and sends all others."""
        batch, too_large = Batch(messages), []
        while batch.unconfirmed:
            try:
                await self._publish(batch, insists=True)
            except TooLarge as error:
                log.error("a message cannot be sent, since it is %s", error)
                too_large.append(batch.unconfirmed.pop(error.index))
        return too_large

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

    @contextlib.contextmanager
    def _giving_up_on_silence(self, session: PublishingSession) -> Iterator[None]:
        """Ends the session if its block takes too long, with no alarm to explain that.

        After a partition, a node may never answer for what it sent to a quorum queue's former
        leader, though the connection is well. The time is counted in looks, so that a process which
        was frozen first gets to read its confirms.
        """
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def look(left: int) -> None:
            nonlocal timer
            if left or session.connection.blocked:
                left = _LOOKS if session.connection.blocked else left - 1
                timer = loop.call_later(_SECONDS_BETWEEN_LOOKS, look, left)
            elif session.is_open:
                session.abort()
                self.reconnector.try_next_url()

        timer = loop.call_later(_SECONDS_BETWEEN_LOOKS, look, _LOOKS)
        try:
            yield
        finally:
            timer.cancel()

    async def _try_once(self, batch: Batch, *, insists: bool) -> str | None:
        """Returns why the batch must be tried again, if any of it is unconfirmed."""
        try:
            session = await self.reconnector.get()
            with self._giving_up_on_silence(session):
                await session.publish(batch)
        except TooLarge as error:
            if insists:
                raise
            raise MessageRefused(f"it is {error}", list(batch.unconfirmed.values())) from None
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
