"""How many attempts ended and how long they took, summed for each queue and ten seconds."""

import collections
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from broker_sched.model.broadcast import INBOX
from broker_sched.model.states import State
from broker_sched.model.times import moment
from broker_sched.protocol.events import Event
from broker_sched.protocol.fleet import Point, Stats
from broker_sched.protocol.requests import GetStats
from broker_sched.store.schema import tallies
from broker_sched.store.sql import BulkInsert, Connection

KEPT_SECONDS = 86_400

_BUCKET_SECONDS = 10
_MOST_POINTS = 60


class _Sums(msgspec.Struct):
    """The columns of `tallies` that add up, in their order."""

    succeeded: int = 0
    failed: int = 0
    retried: int = 0
    ran: int = 0
    """How many attempts `run_time` covers."""
    run_time: float = 0
    waited: int = 0
    """How many attempts `wait_time` covers."""
    wait_time: float = 0


_SUMMED = _Sums.__struct_fields__
_COUNTED_STATES = frozenset({State.SUCCEEDED, State.FAILED, State.RETRYING})

_add = BulkInsert(
    tallies,
    ("at", "queue", *_SUMMED),
    on_conflict=lambda insert: insert.on_conflict_do_update(
        index_elements=["at", "queue"], set_={n: tallies.c[n] + insert.excluded[n] for n in _SUMMED}
    ),
)


def add(connection: Connection, ends: Sequence[Event], now: float) -> None:
    """Counts the ends of attempts. One from a worker whose clock is ahead counts at `now`."""
    buckets: dict[tuple[int, str], _Sums] = collections.defaultdict(_Sums)
    for event in ends:
        if event.state not in _COUNTED_STATES or not event.finished_at:
            continue
        at = int(min(event.finished_at, now)) // _BUCKET_SECONDS * _BUCKET_SECONDS
        sums = buckets[at, INBOX if event.queue.startswith(INBOX) else event.queue]
        if event.state is State.SUCCEEDED:
            sums.succeeded += 1
        elif event.state is State.FAILED:
            sums.failed += 1
        else:
            sums.retried += 1
        if event.started_at is not None:
            sums.ran += 1
            sums.run_time += max(event.finished_at - event.started_at, 0)
        if event.waited is not None:
            sums.waited += 1
            sums.wait_time += event.waited
    # In order, so that two servers cannot deadlock.
    _add.run(
        connection, sorted(key + msgspec.structs.astuple(sums) for key, sums in buckets.items())
    )


def remove_before(connection: Connection, when: float) -> int:
    """Removes up to an hour of the sums before a time. Call it again until it returns zero."""
    if (first := connection.scalar(sa.select(sa.func.min(tallies.c.at)))) is None:
        return 0
    statement = tallies.delete().where(tallies.c.at < min(int(when), first + 3600))
    return connection.execute(statement).rowcount


def read(connection: Connection, wanted: GetStats, now: float, counts: dict[str, int]) -> Stats:
    """The figures of the last `wanted.window` seconds, beside the given counts by state."""
    # Each point covers a whole number of buckets.
    width = -(-wanted.window // (_MOST_POINTS * _BUCKET_SECONDS)) * _BUCKET_SECONDS
    last = int(now) // width
    numbers = range(last - (wanted.window - 1) // width, last + 1)

    number = (tallies.c.at // sa.literal_column(str(width), sa.Integer)).label("number")
    totals = [sa.cast(sa.func.sum(tallies.c[name]), sa.Double) for name in _SUMMED]
    query = sa.select(number, *totals).where(tallies.c.at >= numbers[0] * width).group_by(number)
    if wanted.queue is not None:
        query = query.where(tallies.c.queue == wanted.queue)
    found = {row[0]: _Sums(*row[1:]) for row in connection.execute(query)}

    points = {n: found.get(n, _Sums()) for n in numbers}
    whole = _Sums(*(sum(getattr(sums, name) for sums in points.values()) for name in _SUMMED))
    return Stats(
        total=sum(counts.values()),
        counts=counts,
        window=wanted.window,
        success_rate=_ratio(whole.succeeded, whole.succeeded + whole.failed),
        average_run_time=_ratio(whole.run_time, whole.ran),
        series=[Point(moment(n * width), **_figures(sums)) for n, sums in points.items()],
        **_figures(whole),
    )


def _figures(sums: _Sums) -> dict[str, Any]:
    """The fields that `Stats` and each of its points have alike."""
    return {
        "succeeded": int(sums.succeeded),
        "failed": int(sums.failed),
        "retried": int(sums.retried),
        "average_wait_time": _ratio(sums.wait_time, sums.waited),
    }


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
