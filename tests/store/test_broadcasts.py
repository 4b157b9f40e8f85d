"""Who gets a shard, and what becomes of one that no worker reports on."""

import msgspec
import pytest

from broker_sched import InvalidJob, State
from broker_sched.engine import broadcasts, cancel
from broker_sched.engine.record import record
from broker_sched.engine.schedules import definitions
from broker_sched.engine.workflows import runs
from broker_sched.model import broadcast
from broker_sched.model.job import Job
from broker_sched.model.schedule import Schedule
from broker_sched.store.queries import run_status, shards, workers
from broker_sched.store.rows import Report
from tests.support.store import START, at, ended, heartbeat, taken


def beat(engine, name, seconds=0, **fields):
    engine.now = START + seconds
    heartbeat(engine, name, **{"inbox": f"@{name}", "shards": []} | fields)


def send(engine):
    fleet = workers.live(engine.connection, engine.now)
    engine.run(runs.submit, broadcasts.plan(Job("t", id="r"), fleet))
    return taken(engine)


def rescue(engine):
    found = shards.stranded(engine.connection, engine.now)
    engine.run(broadcasts.end_orphaned, found.orphaned)
    engine.run(broadcasts.resend_undelivered, found.undelivered)
    return taken(engine)


def state(engine, run_id="r"):
    return run_status.summary(engine.connection, run_id).state


def test_only_a_live_worker_with_the_task_and_an_inbox_gets_a_shard(engine):
    beat(engine, "silent", -60)
    beat(engine, "heard while the clock was ahead", 86_400)
    beat(engine, "old", inbox=None)
    beat(engine, "draining", state="draining")
    beat(engine, "stranger", tasks=["other"])
    beat(engine, "good")
    assert [(event.id, event.queue) for event in send(engine)] == [("r/good", "@good")]


def test_a_shard_is_sent_again_only_if_its_worker_surely_lacks_it(engine):
    for name in ("holds", "lacks", "full", "waits"):
        beat(engine, name)
    *_, waits = send(engine)
    retry = msgspec.structs.replace(waits, retry_at=START + 60)
    engine.run(record, [ended(retry, State.RETRYING)])
    beat(engine, "lacks", 1)
    assert not rescue(engine)
    for name, held in (("holds", ["r/holds"]), ("lacks", []), ("full", None), ("waits", [])):
        beat(engine, name, 10, shards=held)
    assert [event.id for event in rescue(engine)] == ["r/lacks"]
    assert not rescue(engine)


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_the_run_ends_whatever_its_workers_were_doing_when_they_went(engine, is_cancelled):
    for name in "abc":
        beat(engine, name)
    _, running, retrying = send(engine)
    engine.run(record, [Report("b", running), ended(retrying, State.RETRYING)])
    if is_cancelled:
        engine.run(cancel.cancel_run, "r")
    beat(engine, "a", 20, inbox="@restarted")
    assert not rescue(engine)
    assert state(engine) == ("cancelled" if is_cancelled else "failed")


def test_a_tick_with_no_worker_is_skipped_and_holds_up_no_later_one(engine):
    schedule = Schedule("s", every=10, overlap="queue", job=Job("t"), broadcast=True)
    engine.run(definitions.put, [schedule])
    assert not at(engine, 10)
    assert state(engine, "s@2027-01-15T08:00:10Z") == "skipped"
    beat(engine, "a", 19)
    (first,) = at(engine, 20)
    assert not at(engine, 30)
    engine.run(record, [ended(first)])
    assert [event.id for event in taken(engine)] == ["s@2027-01-15T08:00:30Z/a"]


def test_copies_that_are_too_large_together_are_refused():
    with pytest.raises(InvalidJob, match="each of 20 workers"):
        broadcast.as_workflow(Job("t", ["x" * 2**20]), {str(n): "@" for n in range(20)})
