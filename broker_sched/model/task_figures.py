"""Counts of how a task's attempts ended and how long they took, from which percentiles follow.

A time is counted in a bucket, and each bucket is 19% wider than the one before. Unlike percentiles,
such counts add up over servers and hours. They are stored, so the buckets may not change.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

MINUTE, HOUR = 60, 3600
KEPT_SECONDS = {MINUTE: 2 * HOUR, HOUR: 8 * 24 * HOUR}
"""By span, how long its counts are kept."""
WAIT_TIME, RUN_TIME = "wait", "run"
"""The measures that have buckets. Any other is the state in which attempts ended."""

_SHORTEST = 0.0001
_BUCKETS_PER_DOUBLING = 4


class Tally(NamedTuple):
    """What one count is of."""

    span: int
    measure: str
    task: str
    at: int
    bucket: int


def bucket_of(seconds: float) -> int:
    if seconds <= _SHORTEST:
        return 0
    return int(math.log2(seconds / _SHORTEST) * _BUCKETS_PER_DOUBLING)


def percentile(counts: Mapping[int, int], share: float) -> float:
    """The time that this share of attempts did not exceed, to within 9%. `counts` is by bucket."""
    left = share * sum(counts.values())
    for bucket in sorted(counts):
        left -= counts[bucket]
        if left <= 0:
            break
    return float(f"{_SHORTEST * 2 ** ((bucket + 0.5) / _BUCKETS_PER_DOUBLING):.3g}")
