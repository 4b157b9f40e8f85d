"""Figures by task. See `model.task_figures`."""

import collections
from collections.abc import Mapping

import sqlalchemy as sa

from broker_sched.model.states import State
from broker_sched.model.task_figures import (
    HOUR,
    KEPT_SECONDS,
    MINUTE,
    RUN_TIME,
    WAIT_TIME,
    Tally,
    percentile,
)
from broker_sched.model.times import moment
from broker_sched.protocol.fleet import Percentiles, Point, TaskStats, TaskSummary
from broker_sched.store.schema import task_tallies
from broker_sched.store.sql import BulkInsert, Condition, Connection

_FIELD_OF_STATE = {
    str(State.SUCCEEDED): "succeeded",
    str(State.FAILED): "failed",
    str(State.RETRYING): "retried",
}
_MOST_POINTS = 60

_c = task_tallies.c
_total = sa.cast(sa.func.sum(_c.total), sa.BigInteger)
_is_outcome = _c.measure.in_(_FIELD_OF_STATE)
_add = BulkInsert(
    task_tallies,
    on_conflict=lambda insert: insert.on_conflict_do_update(
        index_elements=list(task_tallies.primary_key),
        set_={"total": _c.total + insert.excluded.total},
    ),
)


def add(connection: Connection, counts: Mapping[Tally, int]) -> None:
    # In order, so that two servers cannot deadlock.
    _add.run(connection, sorted((*tally, count) for tally, count in counts.items()))


def remove_some_old(connection: Connection, now: float) -> int:
    """Removes the oldest minute and hour, if they are too old. Call it until it returns zero."""
    count = 0
    for span, kept in KEPT_SECONDS.items():
        first = connection.scalar(sa.select(sa.func.min(_c.at)).where(_c.span == span))
        if first is not None and first < now - kept:
            oldest = task_tallies.delete().where(_c.span == span, _c.at == first)
            count += connection.execute(oldest).rowcount
    return count


def summaries(connection: Connection, now: float) -> dict[str, TaskSummary]:
    """The tasks of which an attempt has ended in the last hour."""
    query = sa.select(_c.task, _c.measure, _total).group_by(_c.measure, _c.task)
    found: dict[str, TaskSummary] = {}
    last_hour = _c.span == MINUTE, _c.at >= _starts(HOUR, now)[0]
    for task, measure, count in connection.execute(query.where(*last_hour, _is_outcome)):
        setattr(found.setdefault(task, TaskSummary(task)), _FIELD_OF_STATE[measure], count)
    return found


def read(connection: Connection, task: str, window: int, now: float) -> TaskStats:
    starts = _starts(window, now)
    within = [_c.span == _span(window), _c.task == task, _c.at >= starts[0]]
    points = [Point(moment(at)) for at in starts]
    query = sa.select(_c.at, _c.measure, _c.total).where(*within, _is_outcome)
    for at, measure, count in connection.execute(query):
        point = points[min((at - starts[0]) // starts.step, len(points) - 1)]
        field = _FIELD_OF_STATE[measure]
        setattr(point, field, getattr(point, field) + count)
    times = _percentiles(connection, within)
    return TaskStats(
        name=task,
        window=window,
        succeeded=sum(point.succeeded for point in points),
        failed=sum(point.failed for point in points),
        retried=sum(point.retried for point in points),
        wait_time=times.get(WAIT_TIME),
        run_time=times.get(RUN_TIME),
        series=points,
    )


def _span(window: int) -> int:
    return MINUTE if window <= HOUR else HOUR


def _starts(window: int, now: float) -> range:
    """When each point of a series begins. A point covers a whole number of spans."""
    width = -(-window // (_MOST_POINTS * _span(window))) * _span(window)
    last = int(now) // width * width
    return range(last - (window - 1) // width * width, last + 1, width)


def _percentiles(connection: Connection, within: list[Condition]) -> dict[str, Percentiles]:
    query = sa.select(_c.measure, _c.bucket, _total).group_by(_c.measure, _c.bucket)
    counts: dict[str, dict[int, int]] = collections.defaultdict(dict)
    for measure, bucket, count in connection.execute(
        query.where(*within, _c.measure.in_([WAIT_TIME, RUN_TIME]))
    ):
        counts[measure][bucket] = count
    return {
        measure: Percentiles(*(percentile(its, share) for share in (0.5, 0.95, 0.99)))
        for measure, its in counts.items()
    }
