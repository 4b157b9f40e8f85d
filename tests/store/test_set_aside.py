"""A row that fails holds up only itself, and can be tried again or given up."""

import pytest

from broker_sched import RequestFailed
from broker_sched.engine import aside, cancel, release, rescue
from broker_sched.engine.record import record
from broker_sched.engine.schedules import definitions
from broker_sched.engine.transitions import apply
from broker_sched.engine.workflows import preparing, runs, step_jobs
from broker_sched.model.job import Job
from broker_sched.model.limits import Permit
from broker_sched.model.schedule import Schedule
from broker_sched.model.transitions import LOSE
from broker_sched.model.workflow import Step, WorkflowData
from broker_sched.protocol.requests import ListAside
from broker_sched.store.queries import job_status, run_status, set_aside
from tests.support.store import at, ended, pending, start, taken


def listed(store):
    return {each.id: each.cause for each in set_aside.page(store.connection, ListAside()).entries}


def ids(events):
    return sorted(event.id for event in events)


@pytest.fixture
def broken(monkeypatch):
    """The ids of the jobs whose message cannot be built. Clear it to mend the bug."""
    broken, build = set(), release.job_message

    def job_message(work, job):
        if job.id.partition("@")[0] in broken:
            raise KeyError("a bug")
        return build(work, job)

    monkeypatch.setattr(release, "job_message", job_message)
    return broken


@pytest.mark.parametrize(("act", "state"), [(aside.retry, "queued"), (aside.discard, "cancelled")])
def test_a_job_that_the_clock_cannot_wake(engine, broken, act, state):
    broken.add("bad")
    engine.run(record, [pending(name, delay=1) for name in ("a", "bad", "b")])
    assert (ids(at(engine, 1)), listed(engine)) == (["a", "b"], {"job bad": "KeyError: 'a bug'"})
    broken.clear()
    assert at(engine, 2) == []
    assert engine.run(act, "job bad")
    at(engine, 3)
    assert (job_status.status(engine.connection, "bad").state, listed(engine)) == (state, {})


@pytest.mark.parametrize(("act", "state"), [(aside.retry, "queued"), (aside.discard, "cancelled")])
def test_a_run_that_cannot_go_on_keeps_its_event(engine, broken, act, state):
    broken.add("r/b")
    (first,) = start(engine, a=Step("t"), b=Step("t", after="a"))
    engine.run(record, [ended(first), pending("other")])
    engine.continue_all()
    assert (ids(taken(engine)), list(listed(engine))) == (["other"], ["run r"])
    assert job_status.status(engine.connection, "r/a").state == "succeeded"

    engine.run(aside.retry, "run r")
    engine.continue_all()
    assert list(listed(engine)) == ["run r"]
    broken.clear()
    engine.run(act, "run r")
    engine.continue_all()
    assert (job_status.status(engine.connection, "r/b").state, listed(engine)) == (state, {})


def test_an_error_of_the_database_stays_with_its_run(engine, monkeypatch):
    (first,) = start(engine, a=Step("t"), b=Step("t", after="a"))
    bad_insert = "INSERT INTO facts (name) VALUES ('no value')"
    monkeypatch.setattr(
        step_jobs, "build", lambda work, *_: work.connection.exec_driver_sql(bad_insert)
    )
    engine.run(record, [ended(first), pending("other")])
    assert ids(taken(engine)) == ["other"]
    assert listed(engine)["run r"].startswith("the database refused it")
    assert run_status.summary(engine.connection, "r").state == "running"


def test_a_schedule_that_cannot_fire(engine, broken):
    broken.add("s")
    engine.run(definitions.put, [Schedule("s", every=10, job=Job("t"))])
    assert (at(engine, 10), list(listed(engine))) == ([], ["schedule s"])
    broken.clear()
    engine.run(aside.retry, "schedule s")
    assert len(at(engine, 20)) == 1


@pytest.mark.parametrize(("act", "released"), [(aside.retry, ["bad"]), (aside.discard, [])])
def test_a_job_that_its_limit_cannot_release_stops_no_other(engine, broken, act, released):
    broken.add("bad")
    engine.run(record, [pending(name, Permit("three", 3)) for name in ("a", "bad", "b")])
    assert (ids(taken(engine)), list(listed(engine))) == (["a", "b"], ["job bad"])
    assert not any(check.find(engine.connection) for check in rescue.CHECKS)
    broken.clear()
    engine.run(act, "job bad")
    assert [event.id for event in at(engine, 1) if event.granted] == released


def test_an_operator_who_deals_with_a_schedule_or_run_clears_its_entry(engine, broken):
    broken.update(["resumed", "removed", "r/a"])
    for name in ("resumed", "removed"):
        engine.run(definitions.put, [Schedule(name, every=10, job=Job("t"))])
    start(engine, a=Step("t"))
    at(engine, 10)
    assert len(listed(engine)) == 3
    engine.run(definitions.set_paused, "resumed", is_paused=False)
    engine.run(definitions.remove, "removed")
    engine.run(cancel.cancel_run, "r")
    engine.continue_all()
    assert (listed(engine), run_status.summary(engine.connection, "r").state) == ({}, "cancelled")


@pytest.mark.parametrize("bad", ["0", "3"])
def test_a_run_that_was_discarded_before_it_was_whole_cannot_be_resumed(engine, monkeypatch, bad):
    build = step_jobs.placeholder
    monkeypatch.setattr(
        step_jobs, "placeholder", lambda *args: {}["a bug"] if args[2] == bad else build(*args)
    )
    engine.budget = {"rows": 1}
    flow = WorkflowData("w", {name: Step("t") for name in "0123"}, id="r")
    engine.run(runs.submit, preparing.plan(flow, steps_per_slice=2))
    engine.continue_all()
    engine.run(aside.discard, "run r")
    engine.continue_all()
    with pytest.raises(RequestFailed, match="before all its steps were stored"):
        engine.run(runs.resume, "r")


@pytest.mark.parametrize("is_lost", [False, True])
def test_an_unsent_job_that_is_tried_again_keeps_to_its_limit(engine, is_lost):
    engine.run(record, [pending(name, Permit("one", 1)) for name in "ab"])
    set_aside.add_message(engine.connection, set_aside.UNSENT, engine.released.pop(), "too large")
    if is_lost:
        engine.run(apply, LOSE, ["a"])
    engine.run(aside.retry, *listed(engine))
    released = {event.id: event.granted for event in taken(engine)}
    # A replayed job has no permit: its worker asks for one, as for a new job.
    assert {name for name in released if released[name]} == {"b" if is_lost else "a"}
    assert "a" in released
