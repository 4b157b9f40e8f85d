"""Publishes the new entries of journals.

Whatever the functions of one process add while a confirm is awaited goes out together. So batches
grow with the load, and a function that is alone waits for nothing.
"""

import asyncio
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from broker_sched.amqp.connection import set_if_pending
from broker_sched.client.session import ClientSession
from broker_sched.client.submitting import JobMessage
from broker_sched.client.sync import Client
from broker_sched.model.errors import BrokerUnavailable, TooLargeForBroker
from broker_sched.protocol.events import CAN_WAIT, pack_checkpoints
from broker_sched.protocol.message import ALWAYS_FITS, persistent

_Done = Callable[[Exception | None], object]


class Checkpoints(NamedTuple):
    encoded: list[bytes]
    can_wait: bool
    """Whether no wait follows, for which the server would need them at once."""


class Writer:
    """Any thread may call it. A task on the client's loop for each step would cost more."""

    def __init__(self, client: Client) -> None:
        self._client = weakref.proxy(client)
        self._lock = threading.Lock()
        self._waiting: list[tuple[Checkpoints, _Done]] = []
        self._sending: list[tuple[Checkpoints, _Done]] = []
        self._is_running = False

    def write(self, checkpoints: Checkpoints) -> None:
        """Returns after the broker's confirm."""
        errors: list[Exception | None] = []
        (done := threading.Lock()).acquire()

        def on_done(error: Exception | None) -> None:
            errors.append(error)
            done.release()

        self._add(checkpoints, on_done)
        done.acquire()
        if errors[0] is not None:
            raise errors[0]

    async def write_async(self, checkpoints: Checkpoints) -> None:
        loop = asyncio.get_running_loop()
        done: asyncio.Future[Exception | None] = loop.create_future()

        def on_done(error: Exception | None) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(set_if_pending, done, error)

        self._add(checkpoints, on_done)
        if (error := await done) is not None:
            raise error

    def _add(self, checkpoints: Checkpoints, on_done: _Done) -> None:
        with self._lock:
            self._waiting.append((checkpoints, on_done))
            was_running, self._is_running = self._is_running, True
        if was_running:
            return
        if (runtime := self._client._runtime()) is None:
            self._give_up()
        else:
            runtime.submit(self._send_all).add_done_callback(self._give_up_if_cancelled)

    async def _send_all(self, session: ClientSession) -> None:
        while True:
            with self._lock:
                self._sending, self._waiting = self._waiting, []
                if not self._sending:
                    self._is_running = False
                    return
            answers: Sequence[Exception | None]
            try:
                answers = await _publish(session, [each for each, _ in self._sending])
            except Exception as error:
                answers = [error] * len(self._sending)
            sent, self._sending = self._sending, []
            for (_, on_done), answer in zip(sent, answers, strict=True):
                on_done(answer)

    def _give_up_if_cancelled(self, sending: Future[None]) -> None:
        if sending.cancelled() or sending.exception():
            self._give_up()

    def _give_up(self) -> None:
        with self._lock:
            left, self._sending, self._waiting = self._sending + self._waiting, [], []
            self._is_running = False
        for _, on_done in left:
            on_done(BrokerUnavailable("the client was closed"))


async def _publish(
    session: ClientSession, batch: list[Checkpoints]
) -> list[TooLargeForBroker | None]:
    messages: list[JobMessage] = []
    owners: list[set[int]] = []
    for its_owners, encoded in _packs(batch):
        can_wait = all(batch[owner].can_wait for owner in its_owners)
        message = persistent(session._names.events, "", pack_checkpoints(encoded))
        message.properties["type"] = CAN_WAIT if can_wait else None
        messages.append((str(len(owners)), message))
        owners.append(its_owners)
    answers: list[TooLargeForBroker | None] = [None] * len(batch)
    try:
        await session.submit(messages)
    except TooLargeForBroker as refusal:
        for owner in set().union(*(owners[int(each)] for each in refusal.ids)):
            answers[owner] = refusal
    return answers


def _packs(batch: Sequence[Checkpoints]) -> Iterator[tuple[set[int], list[bytes]]]:
    """The checkpoints of each message, after the indexes of their items. A large one goes alone."""
    owners: set[int] = set()
    pack: list[bytes] = []
    size = 0
    for owner, checkpoints in enumerate(batch):
        for encoded in checkpoints.encoded:
            if pack and size + len(encoded) > ALWAYS_FITS - 1024:
                yield owners, pack
                owners, pack, size = set(), [], 0
            owners.add(owner)
            pack.append(encoded)
            size += len(encoded) + 1
    yield owners, pack


_WRITERS: "weakref.WeakKeyDictionary[Client, Writer]" = weakref.WeakKeyDictionary()


def writer_of(client: Client) -> Writer:
    return _WRITERS.get(client) or _WRITERS.setdefault(client, Writer(client))
