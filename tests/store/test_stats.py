"""What is counted for metrics and `server.stats`."""

import time

import pytest

from broker_sched.engine.record import record
from broker_sched.model.outcome import Error
from broker_sched.model.states import State
from broker_sched.protocol.events import Event
from broker_sched.protocol.requests import GetStats
from broker_sched.store.queries import stats
from broker_sched.store.rows import DeadLetter, Report
from tests.support.store import Store

FAILURE = {"reason": "exception", "error": Error("E", "m")}


@pytest.fixture
def store(database_url):
    with Store(database_url) as store, store.scratch():
        yield store


def ended(job_id, state=State.SUCCEEDED, at=None, took=1, queue="default", task="t", **more):
    at = at or time.time()
    return Event(job_id, state, queue, task, started_at=at - took, finished_at=at, **more)


def test_a_redelivery_counts_only_what_was_not_committed(store):
    def counted(*events):
        def decide(work):
            record(
                work,
                [Report("w", e) if e.started_at else DeadLetter(e, b"", b"{}") for e in events],
            )
            return work.ended_by_workers + work.ended_by_server

        return store.run(decide)

    retry, success = ended("a", State.RETRYING, **FAILURE), ended("a", attempt=2)
    letter = Event("b", State.FAILED, "nowhere", finished_at=1, **FAILURE)
    replayed = ended("b", generation=2)
    assert counted(success) == [success]
    assert counted(retry, success, letter) == [retry, letter]
    assert counted(retry, success, letter, replayed) == [replayed]

    first, second = ended("c"), ended("c", took=2)  # A fault made the job run twice.
    assert counted(first, second, ended("a", attempt=3)) == [first]
    assert counted(second) == []


def test_stats_cover_their_window_and_queue(store):
    now = 1_800_000_005.0
    events = [
        ended("a", at=now, took=1, waited=4),
        ended("b", State.FAILED, at=now - 20, took=2),
        ended("c", State.RETRYING, at=now - 20, took=6, waited=2),
        ended("d", at=now + 500, took=3, queue="mail"),  # Its worker's clock is ahead.
        ended("e", at=now - 3000, took=8),
    ]
    for event in events:
        stats.add(store.connection, [event], now)

    def read(**wanted):
        return stats.read(store.connection, GetStats(**wanted), now, {})

    minute = read(window=60, queue="default")
    assert (minute.success_rate, minute.average_run_time, minute.average_wait_time) == (0.5, 3, 3)
    assert [(p.succeeded, p.failed, p.retried) for p in minute.series] == [
        *[(0, 0, 0)] * 3,
        *[(0, 1, 1), (0, 0, 0), (1, 0, 0)],
    ]
    assert (read(window=60).succeeded, read().succeeded, len(read().series)) == (2, 3, 60)
    stats.remove_before(store.connection, now - 100)
    assert read().succeeded == 2
