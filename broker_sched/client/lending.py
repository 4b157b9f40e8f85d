"""Lets a caller's own thread publish a single job, on a connection that the loop has no use for.

With a broker nearby, handing a job to the loop's thread and back is a large part of a submit. So
when the loop is done with the connection, it stops reading it and puts it on a shelf. Whoever takes
it from there has it alone. There is no lock, on which a signal's handler could deadlock.

A caller deals only with the usual case, a prompt ack. It leaves all else for the loop to read.
"""

import asyncio
import contextlib
import sys
import threading
from collections.abc import AsyncIterator, Sequence
from typing import Any

from broker_sched.amqp.publisher import SentBatch
from broker_sched.amqp.sizes import Batch
from broker_sched.client.session import ClientSession, SubmitProgress
from broker_sched.client.submitting import JobMessage
from broker_sched.client.transport import PikaTransport
from broker_sched.loops import BackgroundTasks, wait_for
from broker_sched.protocol.message import Message
from broker_sched.settings import Settings

_CONFIRM_SECONDS = 0.005
"""How long a caller waits by itself, and so how long it can keep other threads waiting."""
_READ_EVERY = 1.0
"""How often the loop reads what has come meanwhile, such as the broker's heartbeats."""
_LONGEST_LOAN = 0.5
_POLL_SECONDS = 0.02
_GREENLET_LIBRARIES = ("gevent.monkey", "eventlet")


class _Loan:
    """A connection that is on the shelf, or with a caller."""

    def __init__(self, transport: PikaTransport) -> None:
        self.transport = transport
        self._shelf = [transport]

    def take(self) -> bool:
        """Returns False if somebody else has the connection."""
        try:
            self._shelf.pop()
        except IndexError:
            return False
        return True

    def put_back(self) -> None:
        self._shelf.append(self.transport)


class LendingSession(ClientSession):
    def __init__(self, settings: Settings, queues: set[str], loop: asyncio.AbstractEventLoop):
        super().__init__(settings, PikaTransport.connect, queues)
        self._loop = loop
        self._loan: _Loan | None = None
        self._borrowers: set[int] = set()
        """The threads that are in `begin_submit`."""
        self._users = 0
        """How many calls on the loop have the connection, or wait for it."""
        self._returned = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._retiring = BackgroundTasks()

    # On the caller's thread

    @property
    def has_interrupted_a_borrower(self) -> bool:
        """Whether the caller is a signal's handler or a `__del__` in the middle of a submit."""
        return threading.get_ident() in self._borrowers

    def begin_submit(self, messages: Sequence[JobMessage]) -> SentBatch | None:
        """Publishes a single job if it can. If that stays unconfirmed, `submit` must go on."""
        if len(messages) != 1 or self._users or (loan := self._loan) is None:
            return None
        try:
            self._borrowers.add(threading.get_ident())
            return self._publish_on(loan, messages[0][1]) if loan.take() else None
        finally:
            self._borrowers.discard(threading.get_ident())

    def _publish_on(self, loan: _Loan, message: Message) -> SentBatch | None:
        try:
            if self._declared != (loan.transport, frozenset(self._queues)):
                return None
            return loan.transport.publish_blocking(message, _CONFIRM_SECONDS)
        except BaseException:  # After Ctrl-C, say, nobody knows how much has left.
            loan.transport.is_spoiled = True
            raise
        finally:
            loan.put_back()
            if self._users:
                with contextlib.suppress(RuntimeError):  # The client was closed.
                    self._loop.call_soon_threadsafe(self._returned.set)

    # On the loop

    async def submit(self, messages: Sequence[JobMessage], sent: SentBatch | None = None) -> None:
        progress = SubmitProgress(messages) if sent is None else _BegunSubmit(messages, sent)
        async with self._using_the_connection():
            await self._submit(progress)

    async def request(self, *args: Any, **options: Any) -> Any:
        async with self._using_the_connection():
            return await super().request(*args, **options)

    async def close(self) -> None:
        async with self._using_the_connection():
            await self._retiring.cancel()
            await super().close()

    async def _send(self, batch: Batch, progress: SubmitProgress) -> None:
        if isinstance(progress, _BegunSubmit) and (sent := progress.sent):
            progress.sent = None
            await sent.until_answered()
        else:
            await super()._send(batch, progress)

    @contextlib.asynccontextmanager
    async def _using_the_connection(self) -> AsyncIterator[None]:
        self._users += 1
        try:
            if self._loan is not None:
                await self._reclaim(self._loan)
            yield
        finally:
            self._users -= 1
            self._lend()

    async def _reclaim(self, loan: _Loan) -> None:
        is_overdue = False
        while self._loan is loan and not self._take_back():
            if is_overdue:
                # The caller is held up, perhaps by a signal's handler that waits for this call.
                self._loan = self.reconnector.current = None
                self._retiring.start(_close_when_done(loan))
                return
            self._returned.clear()
            is_overdue = not await wait_for(self._returned, _LONGEST_LOAN)
        if loan.transport.connection.pika.is_ending:  # So that the call connects anew at once.
            await asyncio.wait([loan.transport.channel.closed])

    def _take_back(self) -> bool:
        """Returns False if nothing is on the shelf."""
        if (loan := self._loan) is None or not loan.take():
            return False
        self._loan = None
        self._returned.set()
        loan.transport.take_back()
        return True

    def _lend(self) -> None:
        transport = self.reconnector.current
        if self._users or self._loan is not None or not isinstance(transport, PikaTransport):
            return
        if any(name in sys.modules for name in _GREENLET_LIBRARIES):
            return  # A greenlet must not block its thread.
        if transport.lend():
            self._loan = _Loan(transport)
            self._timer = self._timer or self._loop.call_later(_READ_EVERY, self._read)

    def _read(self) -> None:
        self._timer = None
        if self._take_back():
            self._lend()
        elif self._loan is not None:
            self._timer = self._loop.call_later(_POLL_SECONDS, self._read)


async def _close_when_done(loan: _Loan) -> None:
    """Closing sooner would lose the confirm of the caller's job, which would then be sent twice."""
    transport = loan.transport
    try:
        while not loan.take():
            await asyncio.sleep(_POLL_SECONDS)
        transport.take_back()
        while transport.awaits_confirms:
            await asyncio.sleep(_POLL_SECONDS)
    finally:
        await transport.close()


class _BegunSubmit(SubmitProgress):
    """A submit whose message the caller's thread has sent already."""

    def __init__(self, messages: Sequence[JobMessage], sent: SentBatch) -> None:
        super().__init__(messages)
        self.windows = [(messages, sent.batch)]
        self.was_sent = True
        self.sent: SentBatch | None = sent
