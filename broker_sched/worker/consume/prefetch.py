"""How many jobs to hold beyond the running ones.

A small prefetch costs ten times the throughput of short jobs. A large one defeats priority and
starves other workers. So hold a few tens of milliseconds of work.
"""

import math

from broker_sched.settings import MIB

_AHEAD = 0.04
SLOW = 0.25
"""Beside a job this long, a round trip to the broker does not matter."""
MOST_EXTRA = 512
_MOST_BYTES = 16 * MIB


class PrefetchPolicy:
    def __init__(self) -> None:
        self._duration: float | None = None
        self._size = 1.0
        self._jobs = self._bytes = 0
        self._seconds = 0.0

    def observe(self, jobs: int, seconds: float, size: int) -> None:
        self._jobs += jobs
        self._seconds += seconds
        self._bytes += size

    def extra(self, usable_slots: int) -> int:
        """`usable_slots` are those that no slow job is running in."""
        if self._jobs:
            latest = max(self._seconds / self._jobs, 1e-6)
            # Slower is believed at once, faster step by step.
            self._duration = max(latest, math.sqrt(latest * (self._duration or latest)))
            self._size = max(self._bytes / self._jobs, 1)
            self._jobs, self._seconds, self._bytes = 0, 0.0, 0
        if self._duration is None or self._duration >= SLOW:
            return 0
        return int(
            min(usable_slots * _AHEAD / self._duration, _MOST_BYTES / self._size, MOST_EXTRA)
        )
