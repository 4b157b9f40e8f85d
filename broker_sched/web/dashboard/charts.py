"""The overview's bar charts, as heights from 0 to 100."""

from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from broker_sched.protocol.fleet import Point, Stats
from broker_sched.web.dashboard.formatting import duration, number


class Bar(NamedTuple):
    at: datetime
    label: str
    pieces: list[tuple[str, float, float]]
    """Each with its colour's name, its top and its height."""


class Chart(NamedTuple):
    title: str
    figure: str
    peak: str | None
    bars: list[Bar]


def of(stats: Stats) -> list[Chart]:
    part = duration(stats.window / len(stats.series))

    def jobs(count: float) -> str:
        return f"{number(count)} in {part}"

    failures = f"{number(stats.failed)} failed, {number(stats.retried)} retried"
    wait = stats.average_wait_time
    return [
        _chart(stats, "Throughput", f"{number(stats.succeeded)} succeeded", jobs, _succeeded),
        _chart(stats, "Failures", failures, jobs, _failed),
        _chart(stats, "Wait time", f"{duration(wait)} on average" if wait else "", duration, _wait),
    ]


def _succeeded(point: Point) -> dict[str, float]:
    return {"succeeded": point.succeeded}


def _failed(point: Point) -> dict[str, float]:
    return {"failed": point.failed, "retrying": point.retried}


def _wait(point: Point) -> dict[str, float]:
    return {"queued": point.average_wait_time or 0}


def _chart(
    stats: Stats,
    title: str,
    figure: str,
    spell: Callable[[float], str],
    values: Callable[[Point], dict[str, float]],
) -> Chart:
    peak = max(sum(values(point).values()) for point in stats.series)
    bars = []
    for point in stats.series:
        top, pieces = 100.0, []
        for colour, value in values(point).items():
            if value:
                top -= (height := max(100 * value / peak, 1.5))
                pieces.append((colour, round(top, 1), round(height, 1)))
        bars.append(Bar(point.at, spell(sum(values(point).values())), pieces))
    return Chart(title, figure, spell(peak) if peak else None, bars)
