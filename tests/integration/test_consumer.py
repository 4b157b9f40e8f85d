"""A worker's consumer on a real queue, with no job ever started."""

import asyncio
import contextlib
import math

import pytest

from broker_sched.amqp.connection import Connection
from broker_sched.settings import Settings
from broker_sched.worker.consume.consumer import Consumer
from broker_sched.worker.consume.prefetch import PrefetchPolicy
from broker_sched.worker.consume.sources import sources_of
from broker_sched.worker.execute.slots import Slots


class Harness:
    """A consumer with one slot, and a record of what it received and handed back."""

    def __init__(self, lab, connection, channel, queue_type):
        self.received = []
        self.handed_back = []
        self.connection = connection
        self.policy = PrefetchPolicy()
        self.slots = Slots(1, on_finished=lambda: None)
        self.slots.max_starts = 0
        self.consumer = Consumer(
            channels=[channel],
            max_unacked=1000,
            sources=sources_of(["default"], [], lab.names, is_quorum=queue_type == "quorum"),
            names=lab.names,
            slots=self.slots,
            prefetch_policy=self.policy,
            receive=self._receive,
            hand_back=lambda delivery: self.handed_back.append(delivery.body),
            announce_runs_alone=None,
        )
        self._lab = lab

    def _receive(self, delivery, isolation):
        delivery.waiting_since = math.inf  # It is never overdue, however slow the test is.
        self.received.append(delivery.body)
        if delivery.body == b"alone":
            isolation.run_alone(delivery)
        else:
            self.slots.add(delivery)

    async def deliver(self, body):
        self._lab.publish(body, exchange=self._lab.names.route)
        async with asyncio.timeout(30):
            while body not in self.received:
                await asyncio.sleep(0.01)

    async def subscribe_anew_for_short_jobs(self):
        self.policy.observe(jobs=1, seconds=0.001, size=1)
        await self.consumer.adjust()

    async def lose_connection(self):
        self.connection.abort()
        await self.connection.closed
        self.consumer.give_up()


@contextlib.asynccontextmanager
async def consuming(lab, queue_type):
    connection = await Connection.open(lab.url, "test")
    try:
        settings = Settings(url=lab.url, namespace=lab.namespace, queue_type=queue_type)
        await connection.declare(settings, ["default"])
        harness = Harness(lab, connection, await connection.channel(), queue_type)
        await harness.consumer.adjust()
        yield harness
    finally:
        await connection.close()


@pytest.mark.parametrize(("queue_type", "handed_back"), [("quorum", [b"old"]), ("classic", [])])
def test_after_a_lost_connection_only_what_a_quorum_queue_may_strand_is_handed_back(
    lab, queue_type, handed_back
):
    async def scenario():
        async with consuming(lab, queue_type) as harness:
            await harness.deliver(b"old")
            await harness.subscribe_anew_for_short_jobs()
            await harness.deliver(b"new")
            assert (len(harness.slots), harness.handed_back) == (2, [])

            await harness.lose_connection()
            assert (len(harness.slots), harness.handed_back) == (0, handed_back)

    asyncio.run(scenario())


def test_after_a_lost_connection_a_job_that_waited_to_run_alone_is_handed_back(lab):
    async def scenario():
        async with consuming(lab, "quorum") as harness:
            await harness.subscribe_anew_for_short_jobs()
            await harness.deliver(b"other")
            await harness.deliver(b"alone")
            # Nothing acknowledges the other job, so the lone one goes on waiting.
            await harness.consumer.adjust()
            assert harness.handed_back == [b"other"]

            await harness.lose_connection()
            assert harness.handed_back == [b"other", b"alone"]

    asyncio.run(scenario())
