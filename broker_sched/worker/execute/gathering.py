"""Jobs of batch functions, while they wait for enough others."""

import heapq
import math
from collections.abc import Callable, Iterator

from broker_sched.settings import MIB
from broker_sched.worker.delivery import Delivery, DeliveryBatch

MOST_BATCH_BYTES = 16 * MIB
"""A batch is full once its jobs are this large together."""

Entry = tuple[int, int, Delivery]
"""A waiting job after its negated priority and its number of arrival. The lowest starts first."""

_REFILL_SECONDS = 0.02


class Group:
    """Jobs that may share a call."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.entries: list[Entry] = []
        """A heap."""
        self.ripe_at = math.inf
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        return len(self.entries) >= self.size or self._bytes >= MOST_BATCH_BYTES

    def add(self, entry: Entry) -> None:
        heapq.heappush(self.entries, entry)
        self.ripe_at = min(self.ripe_at, entry[2].waiting_since)
        self._bytes += len(entry[2].body)


class Gathering:
    """It has no lock: `Slots` calls it under its own."""

    def __init__(self) -> None:
        self.groups: dict[tuple[object, ...], Group] = {}

    def entries(self) -> Iterator[Entry]:
        return (entry for group in self.groups.values() for entry in group.entries)

    def add(self, entry: Entry) -> None:
        delivery = entry[2]
        if (key := _key_of(delivery)) not in self.groups:
            self.groups[key] = Group(delivery.batch_size)
        self.groups[key].add(entry)

    def first_ripe(self, now: float) -> Group | None:
        """Of the groups that are full or have waited long enough, the one that starts first."""
        ripe = (group for group in self.groups.values() if group.is_full or group.ripe_at <= now)
        return min(ripe, key=lambda group: group.entries[0], default=None)

    def take(self, group: Group, most: int) -> DeliveryBatch:
        """Takes the most urgent jobs of a group out, as a batch."""
        members: list[Delivery] = []
        size = 0
        while group.entries and len(members) < most and size < MOST_BATCH_BYTES:
            members.append(heapq.heappop(group.entries)[2])
            size += len(members[-1].body)
        del self.groups[_key_of(members[0])]
        for entry in group.entries:
            self.add(entry)
        return DeliveryBatch(members)

    def expect_more_like(self, ended: DeliveryBatch, now: float) -> None:
        """The acks of a full batch bring more jobs in a moment, so a remainder waits for those."""
        group = self.groups.get(_key_of(ended.members[0]))
        if group is not None and len(ended.members) == group.size:
            group.ripe_at = max(group.ripe_at, now + _REFILL_SECONDS)

    def withdraw(self, chosen: Callable[[Delivery], bool]) -> list[Entry]:
        entries, self.groups = list(self.entries()), {}
        withdrawn = []
        for entry in entries:
            if chosen(entry[2]):
                withdrawn.append(entry)
            else:
                self.add(entry)
        return withdrawn


def _key_of(delivery: Delivery) -> tuple[object, ...]:
    return (
        delivery.task_name,
        delivery.queue,
        delivery.runner,
        delivery.timeout,
        delivery.batch_size,
    )
