"""Who gets a journal, when it counts as whole, and how its waits end."""

import msgspec
import pytest
import sqlalchemy as sa

from broker_sched import RequestFailed, State
from broker_sched.engine import bulk, cancel, journals, rescue, resend, retention, waits
from broker_sched.engine.record import record
from broker_sched.model import codec
from broker_sched.model.journal import Checkpoint, Claim, Entry, EntryKind, Suspension
from broker_sched.model.times import iso_time
from broker_sched.protocol.fleet import LOST_AFTER, Heartbeat
from broker_sched.protocol.requests import GetSteps, PickJob, SignalJob
from broker_sched.store import schema
from broker_sched.store.queries import journals as stored_journals
from broker_sched.store.queries import lost_jobs, timeline, workers
from tests.support.store import START, at, ended, pending, taken

A, B = "a" * 16, "b" * 16


@pytest.fixture
def engine(engine):
    """The job `j` is released, and stretch `A` holds its journal."""
    engine.now = START
    engine.run(record, [pending("j")])
    taken(engine)
    assert claim(engine, A).answer == "granted"
    return engine


def claim(engine, stretch, restarts=1, is_caught_up=False):
    wanted = Claim("j", stretch, 1, 1, restarts)
    return engine.run(journals.claim, [wanted], is_caught_up=is_caught_up)[0]


def entry(position, kind=EntryKind.STEP, stretch=A, **fields):
    is_step = kind is EntryKind.STEP
    usual = (
        {"state": State.SUCCEEDED, "finished_at": START} if is_step else {"state": State.WAITING}
    )
    fields = usual | {"name": "go", "begun_after": position, "started_at": START} | fields
    return Checkpoint("j", stretch, Entry(position=position, kind=kind, **fields))


def suspension(length, *awaited, stretch=A, restarts=1):
    job = pending("j")
    job.phase *= restarts + 1
    job.suspension = codec.encode(Suspension(stretch, length, list(awaited), "anything"))
    return job


def children(count):
    return [
        entry(
            n,
            EntryKind.JOB,
            item=n,
            child_id=f"c{n}",
            request=msgspec.Raw(b'{"task":"t","id":"c%d"}' % n),
        )
        for n in range(count)
    ]


def steps(engine):
    return timeline.page(engine.connection, GetSteps("j")).steps


def rows_in(engine, table):
    return engine.connection.scalar(sa.select(sa.func.count()).select_from(table))


def test_a_duplicate_is_stale_and_a_redelivery_takes_over_once_the_tracker_has_caught_up(engine):
    assert claim(engine, A).answer == "granted"
    assert claim(engine, B).answer == "stale"
    assert claim(engine, B, restarts=2).answer == "unsure"
    engine.run(record, [entry(0), entry(2)])
    grant = claim(engine, B, restarts=2, is_caught_up=True)
    assert (grant.answer, grant.length, len(grant.entries)) == ("granted", 1, 1)
    assert [A.encode() in message.body for message in engine.released] == [True]

    engine.run(record, [entry(1), entry(2, EntryKind.SLEEP), suspension(3, 2)])
    engine.run(record, [entry(1, stretch=B, name="the holder's")])
    assert [step.name for step in steps(engine)] == ["go", "the holder's"]
    assert not at(engine, 3600)


def test_a_resent_function_outranks_a_stretch_of_which_no_event_came(engine):
    claim(engine, B, restarts=2, is_caught_up=True)
    engine.run(resend.resend, ["j"])
    assert [event.restarts for event in taken(engine)] == [3]


def resent_by_the_rescuer(engine, seconds):
    engine.now = START + seconds
    for check in rescue.CHECKS:
        engine.run(check.mend, check.find(engine.connection))
    return [event.restarts for event in taken(engine)]


def test_a_dropped_duplicate_is_replaced_once_no_worker_runs_the_holder(engine):
    assert not resent_by_the_rescuer(engine, 100)  # With no duplicate, only proof counts.
    assert claim(engine, B).answer == "stale"
    assert not resent_by_the_rescuer(engine, 100 + LOST_AFTER)

    beat = Heartbeat(
        name="w",
        state="live",
        host="h",
        version="1",
        queues=["default"],
        tasks=["t"],
        slots=1,
        busy=1,
        running=["j"],
        started_at=START,
        sent_at=START + 200,
    )
    workers.save(engine.connection, [(beat, START + 200)])
    assert not resent_by_the_rescuer(engine, 200)
    assert resent_by_the_rescuer(engine, 300) == [2]
    assert not resent_by_the_rescuer(engine, 400)
    assert claim(engine, B, restarts=2, is_caught_up=True).answer == "granted"


def test_a_duplicate_is_not_replaced_once_the_function_has_moved_on(engine):
    claim(engine, B)
    engine.run(record, [entry(0, EntryKind.SLEEP, due_at=START), suspension(1, 0)])
    assert len(taken(engine)) == 1
    assert not resent_by_the_rescuer(engine, 100)


def test_a_function_whose_duplicate_was_dropped_does_not_end_as_lost(engine):
    claim(engine, B)
    gone = lost_jobs.overdue_in_queues(
        engine.connection, ["default"], now=START, retry_grace=0, wiped_at=0, most=9
    )
    assert engine.run(rescue.settle_lost, gone["default"], (), 0) == {"resent_function": 1}
    assert [event.restarts for event in taken(engine)] == [2]


def test_a_suspension_waits_for_the_entries_that_it_has_overtaken(engine):
    engine.run(record, [suspension(2, 1), entry(1, EntryKind.SLEEP, due_at=START)])
    assert not taken(engine)
    engine.run(record, [entry(0)])
    assert [event.restarts for event in taken(engine)] == [2]
    engine.run(record, [suspension(2, 1)])  # The tracker has got it a second time.
    assert not taken(engine)
    assert claim(engine, B, restarts=2).length == 2


def test_entries_that_never_come_hold_a_function_for_half_a_minute(engine):
    engine.run(record, [suspension(2, 1), entry(1, EntryKind.SIGNAL)])
    assert not at(engine, 29)
    assert at(engine, 31)
    assert claim(engine, B, restarts=2, is_caught_up=True).length == 0


@pytest.mark.parametrize(("sent_at", "wins"), [(10, True), (10.001, False)])
def test_a_signal_wins_if_it_was_stored_by_the_timeout_and_else_stays(engine, sent_at, wins):
    engine.now = START + sent_at
    engine.run(waits.signal, SignalJob("j", name="go", payload={"api_key": "k", "n": 1}))
    engine.now = START + 20  # The server is late, and sees both at once.
    engine.run(record, [entry(0, EntryKind.SIGNAL, due_at=START + 10), suspension(1, 0)])
    assert taken(engine)
    found = timeline.page(engine.connection, GetSteps("j"))
    assert found.steps[0].result == ({"api_key": "***", "n": 1} if wins else None)
    assert found.signals == ({} if wins else {"go": 1})


def test_too_many_signals_are_refused(engine, monkeypatch):
    monkeypatch.setattr(waits, "MOST_PENDING_SIGNALS", 1)
    engine.run(waits.signal, SignalJob("j", name="go"))
    with pytest.raises(RequestFailed, match="has not taken yet"):
        engine.run(waits.signal, SignalJob("j", name="other"))


def test_children_start_in_slices_and_their_results_outlast_retention(engine):
    engine.budget = {"slice_rows": 2, "rows": 1}
    engine.run(record, [*children(5), suspension(5, 0)])
    assert len(engine.released) <= 2
    engine.continue_all()
    *first, last = taken(engine)
    assert len(first) == 4
    engine.run(record, list(map(ended, first)))
    engine.continue_all()
    while engine.run(retention.remove_some_ended_before, State.SUCCEEDED, START):
        pass
    assert (rows_in(engine, schema.jobs), taken(engine)) == (2, [])
    engine.run(record, [ended(last)])
    engine.continue_all()
    (parent,) = taken(engine)
    assert [step.result for step in steps(engine)] == [[1, 2]] * 5

    engine.run(record, [ended(parent)])
    engine.run(retention.remove_some_ended_before, State.SUCCEEDED, START)
    removed = list(iter(lambda: stored_journals.remove_some_discarded(engine.connection, 2), 0))
    assert removed == [2, 2, 1, 1]
    assert rows_in(engine, schema.journals) == rows_in(engine, schema.journal_entries) == 0


def test_a_cancel_that_overtakes_the_suspension_starts_no_child(engine):
    engine.run(cancel.cancel_job, PickJob("j"))
    engine.run(record, [*children(2), suspension(2, 0)])
    assert [event.id for event in taken(engine)] == ["j"]
    assert claim(engine, B, restarts=2).is_cancelled


def started(engine, **fields):
    """Another function, `k`, whose first stretch has its journal and has reported nothing."""
    engine.run(record, [pending("k", **fields)])
    (event,) = taken(engine)
    engine.run(journals.claim, [Claim("k", B, 1, 1, event.restarts)], is_caught_up=True)
    return event


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_function_that_has_started_does_not_expire_when_it_is_sent_again(engine, is_lost):
    event = started(engine, expires_at=iso_time(START + 60))
    engine.now += 3600
    if is_lost:
        engine.run(resend.resend, ["k"])
    else:
        engine.run(record, [ended(event, State.FAILED)])
        engine.run(bulk.replay_job, PickJob("k"))
    (message,) = engine.released
    assert codec.decode(message.body).get("expires_at") is None


def test_a_submit_is_not_merged_into_a_function_that_keeps_its_first_steps(engine):
    started(engine, key="report", unique="unstarted")
    engine.run(record, [pending("next", key="report", unique="unstarted")])
    assert [event.id for event in taken(engine)] == ["next"]


def test_starting_over_removes_the_earlier_entries(engine):
    again = entry(2, EntryKind.START_OVER, state=State.SUCCEEDED, finished_at=START)
    engine.run(record, [entry(0), entry(1), again, suspension(3, 2)])
    grant = claim(engine, B, restarts=2)
    assert (grant.first, grant.length, rows_in(engine, schema.journal_entries)) == (2, 3, 1)
