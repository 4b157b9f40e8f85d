"""What the rescuer does with each kind of row that nothing would move."""

import msgspec
import pytest

from broker_sched import State
from broker_sched.engine import cancel, notices, rescue, retention
from broker_sched.engine.record import record
from broker_sched.engine.rescue import Repair
from broker_sched.engine.schedules import definitions
from broker_sched.model.job import Job
from broker_sched.model.limits import Permit
from broker_sched.model.schedule import Schedule
from broker_sched.model.workflow import Step, WorkflowData
from broker_sched.protocol.requests import PickJob
from broker_sched.store.queries import job_status, lost_jobs, run_status
from tests.support.store import START, at, ended, pending, start, taken

ONE = Permit("one", 1)
DAY = 86_400


def repairs(store):
    """Runs all checks until they find nothing, and returns those that did."""
    found = set()
    while todo := [
        (each, names) for each in rescue.CHECKS if (names := each.find(store.connection))
    ]:
        for check, names in todo:
            if store.run(check.mend, names):
                found.add(check.repair)
    return found


def snapshot(store, wiped_at=0):
    found = lost_jobs.overdue_in_queues(
        store.connection, ["default"], now=store.now, retry_grace=300, wiped_at=wiped_at, most=99
    )
    return found["default"]


def settle(store, wiped_at=0):
    return store.run(rescue.settle_lost, snapshot(store, wiped_at), (), wiped_at)


def state(store, job_id):
    status = job_status.status(store.connection, job_id)
    return status.state, status.reason


def sql(store, statement):
    store.connection.exec_driver_sql(statement)


@pytest.fixture
def holder(engine):
    """A job that holds a permit, for which the job `next` waits."""
    engine.run(record, [pending("holder", ONE), pending("next", ONE)])
    (holder,) = taken(engine)
    return holder


def test_a_healthy_store_needs_no_repair(engine, holder):
    start(engine, a=Step("t", delay=5), b=Step("t", after="a"))
    engine.run(definitions.put, [Schedule("s", after_each=10, job=Job("t"))])
    at(engine, 0)
    assert repairs(engine) == set()


def test_a_purged_job_ends_as_lost_and_frees_its_permit(engine, holder):
    assert settle(engine) == {Repair.LOST_JOB: 1}
    assert (state(engine, "holder"), taken(engine)[0].id) == (("failed", "lost"), "next")
    engine.run(record, [ended(holder)])  # The proof was wrong.
    assert state(engine, "holder") == ("succeeded", None)


def test_only_a_job_from_before_a_wipe_is_sent_again_and_keeps_its_permit(engine, holder):
    engine.run(record, [pending("timed", delay=20)])
    at(engine, 20)
    assert settle(engine, wiped_at=START + 10) == {Repair.RESENT_JOB: 1, Repair.LOST_JOB: 1}
    assert [(event.id, event.granted) for event in taken(engine)] == [("holder", True)]
    assert settle(engine, wiped_at=START + 10) == {Repair.LOST_JOB: 1}  # It was purged since.


def test_a_job_that_has_moved_or_is_running_is_left_alone(engine, holder):
    before = snapshot(engine)
    assert not engine.run(rescue.settle_lost, before, {"holder"}, 0)
    engine.run(record, [ended(holder)])
    assert not engine.run(rescue.settle_lost, before, (), 0)


def test_a_retry_gets_time_to_leave_the_ladder(engine, holder):
    engine.run(record, [ended(msgspec.structs.replace(holder, retry_at=START + 1), State.RETRYING)])
    engine.run(record, [ended(taken(engine)[0])])
    engine.now = START + 300
    assert not settle(engine)
    engine.now = START + 302
    assert settle(engine) == {Repair.LOST_JOB: 1}


def test_the_cancel_of_a_purged_job_lets_its_limit_run_and_schedule_go_on(engine, holder):
    start(engine, a=Step("t"))
    engine.run(definitions.put, [Schedule("s", every=10, overlap="skip", job=Job("t"))])
    (tick,) = at(engine, 10)
    for job_id in ("holder", "r/a", tick.id):
        engine.run(cancel.cancel_job, PickJob(job_id))
    assert settle(engine) == {Repair.CONFIRMED_CANCEL: 3}
    assert [event.id for event in taken(engine)] == ["next"]
    assert run_status.summary(engine.connection, "r").state == "failed"
    assert len(at(engine, 20)) == 1


@pytest.mark.parametrize(
    ("damage", "wanted"),
    [
        (["DELETE FROM jobs WHERE id = 'holder'"], {Repair.LEAKED_PERMIT}),
        (["DELETE FROM slots"], {Repair.IDLE_LIMIT}),
        (["DELETE FROM slots", "DELETE FROM lines"], {Repair.MISSING_WAIT_QUEUE}),
    ],
)
def test_a_limit_goes_on(engine, holder, damage, wanted):
    for statement in damage:
        sql(engine, statement)
    assert repairs(engine) == wanted
    assert [event.id for event in taken(engine)] == ["next"]


def test_a_scheduled_job_gets_its_timer_back(engine):
    engine.run(record, [pending("a", delay=5)])
    sql(engine, "UPDATE jobs SET due_at = NULL")
    assert repairs(engine) == {Repair.MISSING_TIMER}
    assert (at(engine, 4), len(at(engine, 5))) == ([], 1)


def test_a_run_is_told_of_an_end_that_it_missed(engine):
    (first,) = start(engine, a=Step("t"), b=Step("t", after="a"))
    engine.run(record, [ended(msgspec.structs.replace(first, admitted=False))])
    assert (taken(engine), repairs(engine)) == ([], {Repair.IDLE_RUN})
    assert [event.id for event in taken(engine)] == ["r/b"]


def test_a_run_that_can_never_go_on_fails(engine):
    start(engine, a=Step("t"), b=Step("t", after="a"))
    sql(engine, "DELETE FROM jobs WHERE id = 'r/a'")
    assert repairs(engine) == {Repair.IDLE_RUN}
    assert run_status.summary(engine.connection, "r").state == "failed"
    assert state(engine, "r/b") == ("failed", "lost")


@pytest.mark.parametrize(
    ("table", "wanted"), [("jobs", Repair.ENDED_TICK), ("ticks", Repair.IDLE_SCHEDULE)]
)
def test_a_schedule_goes_on(engine, table, wanted):
    engine.run(definitions.put, [Schedule("s", after_each=10, job=Job("t"))])
    at(engine, 0)
    sql(engine, f"DELETE FROM {table}")
    engine.now = START + 1
    assert repairs(engine) == {wanted}
    assert len(at(engine, 11)) == 1


def test_a_step_of_a_run_that_a_restore_took_away_ends_and_stops_nothing(engine):
    steps = [pending("gone/a", ONE), pending("gone/b", ONE, expires_at="2027-01-15T08:00:05Z")]
    for step in steps:
        step.run_id = "gone"
    engine.run(record, [*steps, pending("timed", delay=6), pending("next", ONE)])
    (first,) = taken(engine)
    assert [event.id for event in at(engine, 6)] == ["timed"]
    engine.run(record, [ended(first)])
    assert (state(engine, "gone/b")[0], taken(engine)[0].id) == ("expired", "next")


def test_times_from_a_clock_that_was_a_day_ahead_are_pulled_back(engine):
    daily = Schedule("daily", cron="0 3 * * *", job=Job("t"), misfire="skip")
    engine.run(definitions.put, [Schedule("s", every=1, job=Job("t")), daily])
    assert engine.run(rescue.pull_back_schedules, "")[0] == 0
    engine.run(record, [pending(name, Permit("rate", 1, 10)) for name in "ab"])
    (first,) = taken(engine)
    at(engine, DAY, missed_before=START + DAY)
    engine.run(record, [ended(first)])
    assert at(engine, 3) == []

    assert engine.run(rescue.pull_back_schedules, "")[0] == 2
    assert engine.run(rescue.pull_back_permits_and_leases) == 1
    assert len(at(engine, 4)) == 1
    assert "b" in [event.id for event in at(engine, 13)]


def test_a_tick_that_fired_after_the_backup_fires_again(engine):
    flow = WorkflowData("w", {"a": Step("t")})
    engine.run(definitions.put, [Schedule("s", every=10, workflow=flow)])
    with engine.connection.begin_nested() as since_the_backup:
        (step,) = at(engine, 10)
        since_the_backup.rollback()
    engine.run(record, [ended(step)])
    (again,) = at(engine, 12)
    engine.run(record, [ended(again)])
    assert run_status.summary(engine.connection, step.id.removesuffix("/a")).state == "succeeded"


def test_a_schedule_that_cannot_be_read_stops_no_repair(engine):
    engine.run(definitions.put, [Schedule(name, every=DAY, job=Job("t")) for name in ("bad", "s")])
    sql(engine, "UPDATE schedules SET spec = substr(spec, 1, 5) WHERE name = 'bad'")
    sql(engine, "UPDATE schedules SET next_at = 2 * next_at")
    assert engine.run(rescue.pull_back_schedules, "")[0] == 1
    sql(engine, "UPDATE schedules SET next_at = NULL")
    assert repairs(engine) == {Repair.IDLE_SCHEDULE}
    assert [event.id.partition("@")[0] for event in at(engine, DAY)] == ["s"]


def test_a_cancelled_run_whose_job_was_lost_is_removed_in_the_end(engine):
    start(engine, a=Step("t"))
    engine.run(cancel.cancel_run, "r")
    settle(engine)
    removed = []
    for days in (2, 31):
        engine.now = START + days * DAY
        engine.run(notices.repeat)
        removed.append(engine.run(retention.remove_some_ended_before, State.CANCELLED, engine.now))
    assert removed == [0, 1]
