"""Finds the jobs that the store expects in a queue or in a worker."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import sqlalchemy as sa

from broker_sched.model.rank import PHASE_DEAD_LETTER
from broker_sched.model.states import State
from broker_sched.protocol.requests import Filter
from broker_sched.store.queries.jobs import SIZE
from broker_sched.store.queries.search import matching
from broker_sched.store.schema import jobs
from broker_sched.store.sql import (
    Condition,
    Connection,
    Row,
    columns,
    distinct_values,
    state_in,
    unindexed,
)

Snapshot = Mapping[int, int]
"""For each job's `seq`, a hash of its state and rank, which changes whenever the job moves."""

_PROGRESS = columns(jobs, "state", "generation", "attempt", "phase")
_TIMES = columns(jobs, "submitted_at", "released_at", "picked_at", "finished_at")
_is_queued = jobs.c.state == str(State.QUEUED)
_is_retrying = jobs.c.state == str(State.RETRYING)
_is_provisional = (jobs.c.state == str(State.CANCELLED)) & (jobs.c.phase < PHASE_DEAD_LETTER)


def queue_names(connection: Connection, after: str, most: int) -> list[str]:
    return distinct_values(connection, jobs.c.queue, most, after)


def expected_in_queues(
    connection: Connection, wanted: Filter, now: float
) -> dict[str, dict[int, int]]:
    """A snapshot, by queue, of the jobs that are queued or whose retry is due."""
    is_expected = _is_queued | (_is_retrying & (jobs.c.retry_at < now))
    return _snapshots(
        connection, None, *matching(wanted, None), is_expected, jobs.c.body.is_not(None)
    )


def overdue_in_queues(
    connection: Connection,
    queues: Collection[str],
    *,
    now: float,
    retry_grace: float,
    wiped_at: float,
    most: int,
) -> dict[str, dict[int, int]]:
    """A snapshot, by queue, of the jobs whose message should have reached one of these queues.

    A retry has `retry_grace` seconds to leave the ladder, unless the ladder was wiped with it.
    """
    is_overdue = (jobs.c.retry_at < now - retry_grace) | (
        (jobs.c.retry_at < now) & (jobs.c.finished_at < wiped_at)
    )
    found: dict[str, dict[int, int]] = defaultdict(dict)
    for condition in (_is_queued, _is_retrying & is_overdue, _is_provisional):
        in_queues = unindexed(jobs.c.queue).in_(queues)
        for queue, snapshot in _snapshots(connection, most, condition, in_queues).items():
            found[queue] |= snapshot
    return found


def running(connection: Connection) -> list[tuple[Row, int]]:
    """The jobs that show as running in a worker, each with its value for a snapshot."""
    query = sa.select(*columns(jobs, "seq", "id", "worker", "started_at"), *_PROGRESS).where(
        jobs.c.state == str(State.RUNNING), jobs.c.worker.is_not(None)
    )
    return [(row, _progress_of(row)) for row in connection.execute(query)]


def released_shards(connection: Connection) -> list[tuple[Row, int]]:
    """The shards that wait for a worker's report, each with its value for a snapshot."""
    shards = sa.select(*columns(jobs, "seq", "id", "queue", "retry_at"), *_PROGRESS, *_TIMES).where(
        jobs.c.shard.is_not(None)
    )
    is_released = state_in(jobs.c.state, (State.QUEUED, State.RUNNING, State.RETRYING))
    query = sa.union_all(shards.where(is_released), shards.where(_is_provisional))
    return [(row, _progress_of(row)) for row in connection.execute(query)]


def unchanged_since(connection: Connection, snapshot: Snapshot) -> list[Row]:
    """The jobs that have not moved since a snapshot, with their sizes and times."""
    has_body = jobs.c.body.is_not(None).label("has_body")
    query = sa.select(jobs.c.seq, jobs.c.id, SIZE, has_body, *_PROGRESS, *_TIMES)
    rows = connection.execute(query.where(jobs.c.seq.in_(snapshot)).order_by(jobs.c.seq))
    return [row for row in rows if _progress_of(row) == snapshot[row.seq]]


def last_moved_at(row: Row) -> float:
    """The latest time that a row of `unchanged_since` has of its job."""
    return float(max(getattr(row, column.name) or 0 for column in _TIMES))


def _snapshots(
    connection: Connection, most: int | None, *conditions: Condition
) -> dict[str, dict[int, int]]:
    query = sa.select(jobs.c.queue, jobs.c.seq, *_PROGRESS).where(*conditions)
    found: dict[str, dict[int, int]] = defaultdict(dict)
    for row in connection.execute(query.order_by(jobs.c.seq).limit(most)):
        found[row.queue][row.seq] = _progress_of(row)
    return found


def _progress_of(row: Row) -> int:
    return hash((row.state, row.generation, row.attempt, row.phase))
