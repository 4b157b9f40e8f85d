"""A row that fails holds up only itself, and can be tried again or given up."""

import pytest

from broker_sched.engine import aside, release
from broker_sched.engine.record import record
from broker_sched.engine.schedules import definitions
from broker_sched.engine.workflows import step_jobs
from broker_sched.model.job import Job
from broker_sched.model.schedule import Schedule
from broker_sched.model.workflow import Step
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
