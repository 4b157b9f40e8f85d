"""Bar charts, as heights from 0 to 100."""

from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from broker_sched.protocol.fleet import Point, Stats, TaskStats
from broker_sched.web.dashboard.formatting import duration, number


class Bar(NamedTuple):
    at: datetime
    label: str
    segments: list[tuple[str, float, float]]
    """The stacked parts of the bar: each one's colour name, top and height."""


class Chart(NamedTuple):
    title: str
    summary: str
    peak: str | None
    bars: list[Bar]


def overview_charts(stats: Stats) -> list[Chart]:
    wait = stats.average_wait_time
    summary = f"{duration(wait)} on average" if wait else ""
    return [*outcome_charts(stats), _chart(stats, "Wait time", summary, duration, _wait)]


def outcome_charts(stats: Stats | TaskStats) -> list[Chart]:
    bar_span = duration(stats.window / len(stats.series))

    def jobs(count: float) -> str:
        return f"{number(count)} in {bar_span}"

    failures = f"{number(stats.failed)} failed, {number(stats.retried)} retried"
    return [
        _chart(stats, "Throughput", f"{number(stats.succeeded)} succeeded", jobs, _succeeded),
        _chart(stats, "Failures", failures, jobs, _failed),
    ]


def _succeeded(point: Point) -> dict[str, float]:
    return {"succeeded": point.succeeded}


def _failed(point: Point) -> dict[str, float]:
    return {"failed": point.failed, "retrying": point.retried}


def _wait(point: Point) -> dict[str, float]:
    return {"queued": point.average_wait_time or 0}


def _chart(
    stats: Stats | TaskStats,
    title: str,
    summary: str,
    to_text: Callable[[float], str],
    values: Callable[[Point], dict[str, float]],
) -> Chart:
    peak = max(sum(values(point).values()) for point in stats.series)
    bars = []
    for point in stats.series:
        top = 100.0
        segments = []
        for colour, value in values(point).items():
            if value:
                height = max(100 * value / peak, 1.5)  # A small value must still be visible.
                top -= height
                segments.append((colour, round(top, 1), round(height, 1)))
        bars.append(Bar(point.at, to_text(sum(values(point).values())), segments))
    return Chart(title, summary, to_text(peak) if peak else None, bars)
