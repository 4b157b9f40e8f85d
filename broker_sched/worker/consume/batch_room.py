"""How many more jobs a worker fetches from a queue so that its batches fill. It does no I/O.

A prefetch covers all of a queue's jobs, and slow plain jobs must not be hoarded for the sake of a
few batched ones. So the room follows how many jobs of batch functions the worker has lately held.
"""

import collections
from typing import NamedTuple

from broker_sched.worker.consume.prefetch import SLOW_JOB_SECONDS
from broker_sched.worker.delivery import Delivery, DeliveryBatch
from broker_sched.worker.execute.gathering import MOST_BATCH_BYTES

_MEMORY_SECONDS = 2
_MOST_JOBS = 2000


class Room(NamedTuple):
    wanted: int
    held: int


class _Sighting(NamedTuple):
    """The most jobs of batch functions that the worker has lately held from one queue."""

    at: float
    jobs: int
    job_bytes: float
    sizes: list[int]
    """The size of the batches of each of their tasks."""


class BatchRoom:
    def __init__(self) -> None:
        self._sightings: dict[str, _Sighting] = {}

    def by_queue(
        self, gathering: list[Delivery], batches: list[DeliveryBatch], usable_slots: int, now: float
    ) -> dict[str, Room]:
        """`usable_slots` are those in which nothing slow is running."""
        held = collections.defaultdict(list)
        in_slow_batches: collections.Counter[str] = collections.Counter()
        for delivery in gathering:
            held[delivery.queue].append(delivery)
        for batch in batches:
            first = batch.members[0]
            held[first.queue] += batch.members
            if now - (first.started_at or now) > SLOW_JOB_SECONDS:
                in_slow_batches[first.queue] += len(batch.members) - 1
        self._remember(held, now)

        rooms = {}
        for queue, seen in self._sightings.items():
            # Each slot brings a prefetch of one by itself.
            for_each_slot = (max(seen.sizes) - 1) * usable_slots
            for_each_task = sum(size - 1 for size in seen.sizes) if usable_slots else 0
            needed = in_slow_batches[queue] + max(for_each_slot, for_each_task)
            # A power of two changes seldom, and each change costs a new subscription.
            by_use = 2 << seen.jobs.bit_length()
            by_memory = int(2 * MOST_BATCH_BYTES / seen.job_bytes) + 1
            rooms[queue] = Room(min(needed, by_use, by_memory, _MOST_JOBS), len(held[queue]))
        return rooms

    def _remember(self, held: dict[str, list[Delivery]], now: float) -> None:
        self._sightings = {
            queue: seen
            for queue, seen in self._sightings.items()
            if abs(now - seen.at) < _MEMORY_SECONDS
        }
        for queue, jobs in held.items():
            if queue not in self._sightings or len(jobs) >= self._sightings[queue].jobs:
                sizes = {(job.task_name, job.timeout, job.batch_size) for job in jobs}
                job_bytes = sum(len(job.body) for job in jobs) / len(jobs)
                self._sightings[queue] = _Sighting(now, len(jobs), job_bytes, [s[2] for s in sizes])
