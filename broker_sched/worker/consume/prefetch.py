"""The prefetch policy: how many jobs a worker holds beyond those that it runs. It does no I/O.

A small prefetch costs ten times the throughput of short jobs. A large one defeats priority and
starves other workers. So a worker holds a few tens of milliseconds of work.

In this module `slots` is the worker's number of slots, `extra` is how many jobs it wants beyond
those, and `held` is how many it has, running or waiting for a slot.
"""

import enum

from broker_sched.settings import MIB

SLOW_JOB_SECONDS = 0.25
"""Beside a job this long, a round trip to the broker does not matter."""
MAX_WAIT_SECONDS = 1.0
"""A job that has waited this long for a slot is handed back, so that another worker can run it."""
MAX_EXTRA = 512

_SECONDS_AHEAD = 0.04
_MAX_EXTRA_BYTES = 16 * MIB
_JOBS_FOR_A_FULL_STEP = 16


class PrefetchPolicy:
    """Estimates from finished jobs how many extra jobs keep the slots busy."""

    def __init__(self) -> None:
        self._job_seconds: float | None = None
        self._job_bytes = 1.0
        self._forget_observations()

    def observe(self, *, jobs: int, seconds: float, size: int) -> None:
        """Notes finished jobs, with their total running time and their bytes in and out."""
        self._observed_jobs += jobs
        self._observed_seconds += seconds
        self._observed_bytes += size

    def extra(self, usable_slots: int) -> int:
        """How many extra jobs to hold. `usable_slots` are those in which no slow job is running."""
        if self._observed_jobs:
            self._update_estimates()
        if self._job_seconds is None or self._job_seconds >= SLOW_JOB_SECONDS:
            return 0
        by_time = usable_slots * _SECONDS_AHEAD / self._job_seconds
        by_memory = _MAX_EXTRA_BYTES / self._job_bytes
        return int(min(by_time, by_memory, MAX_EXTRA))

    def _update_estimates(self) -> None:
        latest = max(self._observed_seconds / self._observed_jobs, 1e-6)
        earlier = self._job_seconds or latest
        # The estimate follows slower jobs at once, and faster ones in steps of at most halfway. A
        # few quick jobs among slow ones move it little, or the prefetch would swing to and fro.
        step = min(self._observed_jobs / _JOBS_FOR_A_FULL_STEP, 1) / 2
        self._job_seconds = max(latest, earlier * (latest / earlier) ** step)
        self._job_bytes = max(self._observed_bytes / self._observed_jobs, 1)
        self._forget_observations()

    def _forget_observations(self) -> None:
        self._observed_jobs = 0
        self._observed_seconds = 0.0
        self._observed_bytes = 0


class Shrink(enum.Enum):
    """Whether to cancel the subscriptions because their prefetch is too large."""

    NO = enum.auto()
    YES = enum.auto()
    IF_QUEUES_HAVE_JOBS = enum.auto()


def should_shrink(*, prefetch: int, slots: int, extra: int, held: int, is_quorum: bool) -> Shrink:
    """Says whether the prefetch must go down. It may be up to twice the extra that is wanted."""
    largest = slots + 2 * extra
    if prefetch <= largest:
        return Shrink.NO
    if not is_quorum:
        return Shrink.YES
    # A quorum queue redelivers a job that is in transit during a cancel, which looks like a crash.
    # A large prefetch harms only once it is in use, and only a backlog makes the cancel safe.
    return Shrink.IF_QUEUES_HAVE_JOBS if held > largest else Shrink.NO


def larger_prefetch(
    *, prefetch: int, slots: int, extra: int, held: int, held_from_cancelled: int, unsettled: int
) -> int | None:
    """The prefetch with which to subscribe anew, or None if the present one will do.

    `held_from_cancelled` are the held jobs that the present prefetch does not count. `unsettled`
    are all deliveries that are not acknowledged, including those that wait for a confirm.
    """
    if unsettled - held > 2 * MAX_EXTRA + slots:
        return None  # The broker is not confirming, and each new subscription would fetch more.
    if extra:
        if prefetch < slots + extra / 2 and held < slots + extra:
            return slots + extra
    elif held < slots and prefetch + held_from_cancelled < slots:
        return slots - held
    return None
