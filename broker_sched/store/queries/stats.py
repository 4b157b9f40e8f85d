"""How many attempts ended, and how long they took, for each queue and ten seconds."""

from typing import Any

import sqlalchemy as sa

from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model.states import State
from broker_sched.model.times import moment
from broker_sched.protocol.fleet import Point, Stats
from broker_sched.protocol.requests import GetStats
from broker_sched.store.schema import tallies
from broker_sched.store.sql import Bulk

KEPT_SECONDS = 86_400
_STEP = 10
_POINTS = 60
_SUMMED = tallies.c.keys()[2:]
_PLACES = {State.SUCCEEDED: 0, State.FAILED: 1, State.RETRYING: 2}

_add = Bulk(
    tallies,
    on_conflict=lambda insert: insert.on_conflict_do_update(
        index_elements=["at", "queue"], set_={n: tallies.c[n] + insert.excluded[n] for n in _SUMMED}
    ),
)


def add(work: UnitOfWork) -> None:
    sums: dict[tuple[int, str], list[float]] = {}
    for event in (*work.attempts, *work.ended_here):
        if (place := _PLACES.get(event.state)) is not None and (ended := event.finished_at):
            key = int(min(ended, work.now)) // _STEP * _STEP, event.queue
            row = sums.get(key) or sums.setdefault(key, [0] * len(_SUMMED))
            row[place] += 1
            if event.started_at is not None:
                row[3] += 1
                row[4] += max(ended - event.started_at, 0)
            if event.waited is not None:
                row[5] += 1
                row[6] += event.waited
    _add.run(work.connection, [(*key, *row) for key, row in sums.items()])


def remove_before(connection: sa.Connection, when: float) -> None:
    connection.execute(tallies.delete().where(tallies.c.at < int(when)))


def stats(connection: sa.Connection, wanted: GetStats, now: float, counts: dict[str, int]) -> Stats:
    width = -(-wanted.window // (_POINTS * _STEP)) * _STEP
    parts = range(int(now) // width - (wanted.window - 1) // width, int(now) // width + 1)
    part = (tallies.c.at // sa.literal_column(str(width), sa.Integer)).label("part")
    query = sa.select(part, *(sa.cast(sa.func.sum(tallies.c[n]), sa.Double) for n in _SUMMED))
    query = query.where(tallies.c.at >= parts[0] * width).group_by(part)
    if wanted.queue is not None:
        query = query.where(tallies.c.queue == wanted.queue)
    found = {row[0]: row[1:] for row in connection.execute(query)}
    rows = [dict(zip(_SUMMED, found.get(n, [0] * len(_SUMMED)), strict=True)) for n in parts]
    whole = {name: sum(row[name] for row in rows) for name in _SUMMED}
    return Stats(
        total=sum(counts.values()),
        counts=counts,
        window=wanted.window,
        success_rate=_ratio(whole["succeeded"], whole["succeeded"] + whole["failed"]),
        average_run_time=_ratio(whole["run_time"], whole["ran"]),
        series=[Point(moment(n * width), **_shared(r)) for n, r in zip(parts, rows, strict=True)],
        **_shared(whole),
    )


def _shared(sums: dict[str, float]) -> dict[str, Any]:
    counted = {name: int(sums[name]) for name in ("succeeded", "failed", "retried")}
    return counted | {"average_wait_time": _ratio(sums["wait_time"], sums["waited"])}


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
