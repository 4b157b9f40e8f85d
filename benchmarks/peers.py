"""This project beside its peers: all in turn on one broker, round after round."""

import collections
import functools
import os
import statistics
from collections.abc import Callable
from importlib.metadata import version
from typing import NamedTuple

from benchmarks import races
from benchmarks.harness import Harness

ROUNDS = int(os.environ.get("ROUNDS", 3))
MODULES = {
    "broker-sched": races.OURS,
    "Celery": "with_celery",
    "Dramatiq": "with_dramatiq",
    "Taskiq": "with_taskiq",
    "bare pika": "with_pika",
}
PEERS = ("Celery", "Dramatiq", "Taskiq")
_ALL_BUT_CELERY = ("Dramatiq", "Taskiq", "bare pika")


class Race(NamedTuple):
    title: str
    jobs: int
    measure: Callable
    left_out: tuple[str, ...] = ()


RACES = {
    "drain": Race("drain, def", 30_000, races.drain),
    "drain-async": Race(
        "drain, async def",
        30_000,
        functools.partial(races.drain, task="noop_async"),
        ("Celery", "bare pika"),
    ),
    "drain-process": Race(
        "drain, in child processes",
        20_000,
        functools.partial(races.drain, task="in_child"),
        _ALL_BUT_CELERY,
    ),
    "finish": Race("publish to finish", 50_000, races.publish_to_finish, ("bare pika",)),
    "bulk": Race(
        "confirmed bulk submit", 10_000, functools.partial(races.submit, how="bulk"), ("bare pika",)
    ),
    "single": Race(
        "confirmed submit, one at a time", 1_000, functools.partial(races.submit, how="single")
    ),
    "latency": Race("idle submit to start", 500, races.latency),
    "result": Race("submit to result", 300, races.result, _ALL_BUT_CELERY),
    "naps": Race("concurrent sleeps of 100 ms", 1_000, races.naps, ("Celery", "bare pika")),
    "fan-out": Race("fan-out and join", 1_000, races.fan_out, _ALL_BUT_CELERY),
}

medians = {}
"""By a race's title and unit, and then by contender."""


def run(race, url):
    figures = collections.defaultdict(lambda: collections.defaultdict(list))
    for _ in range(ROUNDS):
        for name in [name for name in MODULES if name not in race.left_out]:
            with Harness(url, race.jobs) as harness:
                for unit, value in race.measure(harness, MODULES[name]).items():
                    figures[unit][name].append(value)
    for unit, measured in figures.items():
        median_of = medians[race.title, unit] = {
            n: statistics.median(v) for n, v in measured.items()
        }
        # More is better for a rate, and less for a time or a size.
        sign = 1 if unit == "jobs/s" else -1
        best = max((name for name in median_of if name in PEERS), key=lambda n: sign * median_of[n])
        print(f"{race.title}, {race.jobs:,} jobs, in {unit}; median and range of {ROUNDS}")
        for name, values in measured.items():
            label = f"{name} {version(name.split()[-1])}"
            spread = f"({_short(min(values))} to {_short(max(values))})"
            ratio = (median_of[name] / median_of[best]) ** sign
            print(f"  {label:<20}{_short(median_of[name]):>8}  {spread:<20}{ratio:.2f}x {best}")


def _short(value):
    return f"{value:,.0f}" if value >= 20 else f"{value:.2f}"
