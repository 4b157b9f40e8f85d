"""Gathers the proof that a queue has lost its jobs.

A queue cannot be searched. But a job that the store expects there is lost if, for longer than two
heartbeats, the queue is empty, no worker holds one of its jobs back, none is on its way from the
outbox, and the job's row does not change although the tracker has caught up.
"""

import asyncio
import time
from collections.abc import Iterable
from typing import NamedTuple

from broker_sched.protocol.fleet import HEARTBEAT_SECONDS, Heartbeat
from broker_sched.server.broker_session import BrokerSession
from broker_sched.server.operations.context import Context
from broker_sched.store.queries import outbox, workers

_WATCH_SECONDS = 2 * HEARTBEAT_SECONDS + 2
_SILENCE_SECONDS = 45
"""By then the broker has closed the connection of a frozen worker, and taken its jobs back."""
_TIMEOUT = 10


class Proof(NamedTuple):
    queues: set[str]
    """The queues in which a job that has not moved is lost, unless it is running."""
    running: set[str]
    """The ids of the jobs that some worker was running meanwhile, or gathering for a batch."""


class LossWatch:
    """Make it before you read the jobs that you suspect."""

    def __init__(self, context: Context, broker: BrokerSession) -> None:
        self._context = context
        self._broker = broker

    async def empty_queues(self, queues: Iterable[str]) -> set[str]:
        return set(await self._consumers_of_empty(queues))

    async def prove(self, queues: set[str]) -> Proof:
        """Watches the queues. Raises `TimeoutError` if the broker or the tracker is held up."""
        began = time.time()
        proof = Proof(set(queues), set())
        await self.check_that_workers_can_report()
        for queue in queues:
            if await self._context.database.read(outbox.has_unsent, queue, began):
                proof.queues.discard(queue)
        for _ in range(_WATCH_SECONDS):
            await self._look(proof)
            await asyncio.sleep(1)
        await self.check_that_workers_can_report()
        await asyncio.wait_for(self._broker.tracker.catch_up(), _TIMEOUT)
        for beat, seen_at in await self._look(proof):
            is_fresh = seen_at > began + HEARTBEAT_SECONDS
            silent_since = max(seen_at, self._broker.connected_at)
            if not is_fresh and began < silent_since + _SILENCE_SECONDS:
                proof.queues.difference_update(beat.queues)
        return proof

    async def _look(self, proof: Proof) -> list[tuple[Heartbeat, float]]:
        """Strikes the queues that may still have their jobs. Returns the latest heartbeats."""
        consumers = await self._consumers_of_empty(proof.queues)
        beats = await self._context.database.read(workers.latest_heartbeats)
        for beat, seen_at in beats:
            if time.time() < seen_at + _WATCH_SECONDS:
                proof.running.update(beat.running, beat.gathering or ())
                proof.queues.difference_update(_may_hold_back(beat))
                for queue in consumers.keys() & beat.queues:
                    consumers[queue] -= 1
        # Any further consumer is unknown, and may hold anything.
        proof.queues.intersection_update(queue for queue, count in consumers.items() if count <= 0)
        return beats

    async def _consumers_of_empty(self, queues: Iterable[str]) -> dict[str, int]:
        """A missing queue is left out: it may only be on a node that is down."""
        names = {self._context.names.queue(q): q for q in queues if len(q.encode()) <= 100}
        found = await self._broker.inspect(names, seconds=_TIMEOUT)
        return {names[name]: each.consumers for name, each in found.items() if not each.messages}

    async def check_that_workers_can_report(self) -> None:
        """During an alarm a worker cannot even say that it holds jobs that it has finished."""
        await asyncio.wait_for(self._context.broker_watch.probe(), _TIMEOUT)


def _may_hold_back(beat: Heartbeat) -> list[str]:
    """The queues of which a worker may have a job that it does not list as running."""
    if beat.busy > len(beat.running):
        return beat.queues
    if beat.holding is None:  # A worker of release 0.1 keeps no job waiting beside a free slot.
        return beat.queues if beat.busy >= beat.slots else []
    return beat.holding
