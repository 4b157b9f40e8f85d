"""The tracker lets copies linger, so that a commit serves many, until somebody needs them."""

import asyncio
import contextlib

import pytest

from broker_sched.amqp.connection import Connection
from broker_sched.server import batch_consumer
from broker_sched.server.batch_consumer import BatchConsumer
from broker_sched.settings import load_settings


class Watched:
    """A consumer of the tracker's queue, and the batches that it hands on."""

    def __init__(self, lab, channel):
        self.consumer = BatchConsumer(
            channel,
            lab.names.tracker,
            is_quorum=lab.settings["queue_type"] == "quorum",
            lingering_exchange=lab.names.jobs,
        )
        self.batches = asyncio.Queue()
        self._lab = lab
        self._channel = channel

    async def settle(self, batch):
        self.consumer.acks.ack([arrival.tag for arrival in batch])
        self.batches.put_nowait([arrival.body for arrival in batch])

    async def copies_arrive(self, *bodies):
        """Publishes jobs, and returns once the consumer has had the chance to hand them on."""
        for body in bodies:
            self._lab.publish(body)
            while await self._channel.ready_count(self._lab.names.tracker):
                pass

    async def next_batch(self):
        return await asyncio.wait_for(self.batches.get(), 30)


@contextlib.asynccontextmanager
async def watching(lab):
    connection = await Connection.open(lab.url, "test")
    await connection.declare(load_settings(**lab.settings), ["default"])
    watched = Watched(lab, await connection.channel())
    running = asyncio.create_task(watched.consumer.run(watched.settle))
    try:
        yield watched
    finally:
        running.cancel()
        await asyncio.wait([running])
        await connection.close()


@pytest.fixture
def endless_linger(monkeypatch):
    """With no time limit, only the cause that a test gives can end the linger."""
    monkeypatch.setattr(batch_consumer, "_LINGER", 3600)


def test_an_event_takes_the_lingering_copies_with_it(lab, endless_linger):
    async def main():
        async with watching(lab) as watched:
            for _ in range(2):  # The linger starts anew after each batch.
                await watched.copies_arrive(b"a", b"b")
                assert watched.batches.empty()
                lab.publish(b"event", exchange=lab.names.events)
                assert await watched.next_batch() == [b"a", b"b", b"event"]

    asyncio.run(main())


@pytest.mark.parametrize("wait", [BatchConsumer.catch_up, BatchConsumer.flush])
def test_a_reader_ends_the_linger(lab, endless_linger, wait):
    async def main():
        async with watching(lab) as watched:
            await watched.copies_arrive(b"a", b"b")
            assert watched.batches.empty()
            await asyncio.wait_for(wait(watched.consumer), 30)
            assert watched.batches.get_nowait() == [b"a", b"b"]

    asyncio.run(main())


def test_a_quarter_of_the_prefetch_ends_the_linger(lab, endless_linger, monkeypatch):
    monkeypatch.setattr(batch_consumer, "_PREFETCH", 12)

    async def main():
        async with watching(lab) as watched:
            await watched.copies_arrive(b"a", b"b")
            assert watched.batches.empty()
            await watched.copies_arrive(b"c")
            assert await watched.next_batch() == [b"a", b"b", b"c"]

    asyncio.run(main())


def test_a_copy_that_nobody_needs_is_handed_on_when_the_linger_is_over(lab):
    async def main():
        async with watching(lab) as watched:
            lab.publish(b"a")
            assert await watched.next_batch() == [b"a"]

    asyncio.run(main())
