"""The arrivals of `benchmarks.mixed`, the same for every contender and round."""

import itertools
import math
import random
from typing import NamedTuple

SLOTS = 32
LOAD = 0.8
RETRY_SECONDS = 1
PRIORITIES = {"high": 7, "medium": 4, "low": 1}

_SHARES = (0.2, 0.5, 0.3)
_SECONDS = 30
_SHORTEST, _LONGEST = 0.005, 2
_DELAYED, _FLAKY = 0.1, 0.02


class Job(NamedTuple):
    arrival: float
    seconds: float
    priority: str
    delay: float
    is_flaky: bool


def plan():
    draw = random.Random(1)
    mean = (_LONGEST - _SHORTEST) / math.log(_LONGEST / _SHORTEST)
    count = round(LOAD * SLOTS * _SECONDS / mean)
    jobs = []
    for arrival in itertools.accumulate(draw.expovariate(1) for _ in range(count)):
        seconds = _SHORTEST * (_LONGEST / _SHORTEST) ** draw.random()
        (priority,) = draw.choices(list(PRIORITIES), _SHARES)
        # No job is both, since Taskiq would wait for the job's delay again before the retry.
        kind = draw.random()
        delay = draw.uniform(1, 5) if kind < _DELAYED else 0
        jobs.append(Job(arrival, seconds, priority, delay, kind > 1 - _FLAKY))
    # Scaled to the work that was really drawn, so that the load does not depend on the seed.
    work = sum(job.seconds * (1 + job.is_flaky) for job in jobs)
    scale = work / (LOAD * SLOTS) / jobs[-1].arrival
    return [job._replace(arrival=job.arrival * scale) for job in jobs]
