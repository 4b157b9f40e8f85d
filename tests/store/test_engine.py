"""The engine's decisions, with a clock that the test sets, on both databases."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker_sched import RequestFailed, State
from broker_sched.amqp.forwarding import pack_properties
from broker_sched.engine import cancel, notices
from broker_sched.engine.record import record
from broker_sched.engine.schedules import definitions
from broker_sched.engine.workflows import preparing, runs
from broker_sched.model import schedule
from broker_sched.model.job import Job
from broker_sched.model.limits import Permit
from broker_sched.model.schedule import Schedule
from broker_sched.model.workflow import Step, WorkflowData
from broker_sched.protocol.events import Event
from broker_sched.protocol.notices import KEPT_SECONDS
from broker_sched.protocol.requests import GetRun, PickJob
from broker_sched.store.queries import job_status, run_status, schedules
from broker_sched.store.queries.timers import next_due
from broker_sched.store.rows import Copy, PendingJob, Report
from tests.support.store import START, Store, at, ended, pending, start, taken


@pytest.fixture
def store(database_url):
    with Store(database_url) as store:
        store.now = START
        yield store


def test_due_jobs_go_out_by_priority_and_then_by_time(store):
    jobs = [Job("t", id=f"{p}-{n}", priority=p, delay=n) for n in (3, 1, 2, 9) for p in (2, 8)]
    with store.scratch():
        rows = [
            PendingJob.of(j, j.id, START, phase=1 << 31, body=msgspec.json.encode(j)) for j in jobs
        ]
        store.run(record, rows + rows)
        assert (at(store, 0.999), next_due(store.connection)) == ([], START + 1)
        assert " ".join(event.id for event in at(store, 3)) == "8-1 8-2 8-3 2-1 2-2 2-3"
        store.run(record, rows)
        assert at(store, 3) == []


@st.composite
def workflows(draw):
    steps = {}
    for name in map(str, range(draw(st.integers(1, 9)))):
        after = (
            draw(st.lists(st.sampled_from(list(steps)), max_size=3, unique=True)) if steps else []
        )
        when = (
            draw(st.sampled_from(["succeeded", "succeeded", "always", "failed"]))
            if after
            else "succeeded"
        )
        fan = draw(
            st.sampled_from([{}, {}, {"for_each": []}, {"for_each": [1, 2, 3], "max_parallel": 2}])
        )
        steps[name] = Step("t", after=after, when=when, **fan)
    return WorkflowData("w", steps, id="r")


@settings(max_examples=40)
@given(flow=workflows(), data=st.data())
def test_no_step_is_released_early_twice_or_never(store, flow, data):
    def state(name):
        return job_status.status(store.connection, f"r/{name}").state

    def play(may_fail):
        pending, released = [], []
        while True:
            for event in taken(store):
                step = flow.steps[event.id.split("/")[1]]
                parents = [state(parent) for parent in step.after]
                assert event.id not in released + list(succeeded)
                assert all(parent.is_final for parent in parents)
                assert step.when == "always" or (set(parents) <= {"succeeded"}) == (
                    step.when == "succeeded"
                )
                released.append(event.id)
                fails = may_fail and data.draw(st.integers(0, 4)) == 0
                succeeded.update([] if fails else [event.id])
                pending += [
                    Report("w", event),
                    ended(event, State.FAILED if fails else State.SUCCEEDED),
                ]
            if not pending:
                return released
            pending = list(data.draw(st.permutations(pending)))
            size = data.draw(st.integers(1, 4))
            history.extend(batch := pending[:size])
            del pending[:size]
            store.run(record, batch + data.draw(st.lists(st.sampled_from(history), max_size=3)))

    with store.scratch():
        history, succeeded = [], set()
        store.run(runs.submit, preparing.plan(flow))
        released = play(may_fail=True)
        run = run_status.status(store.connection, GetRun("r"))
        assert run.state == ("succeeded" if succeeded == set(released) else "failed")
        for name, step in flow.steps.items():
            parents = {state(parent) for parent in step.after}
            must_run = step.when == "always" or (step.when == "succeeded") == (
                parents <= {"succeeded"}
            )
            assert state(name).is_final
            if step.when != "failed" or "skipped" not in parents:
                assert (state(name) != "skipped") == must_run
        store.run(runs.resume, "r")
        play(may_fail=False)
        assert run_status.summary(store.connection, "r").state == "succeeded"


def test_skipping_a_long_chain_goes_on_in_later_transactions(store):
    steps = {str(n): Step("t", after=[str(n - 1)] if n else []) for n in range(150)}
    flow = WorkflowData("w", steps, id="r")
    with store.scratch():
        store.run(runs.submit, preparing.plan(flow))
        store.budget = {"rows": 100}
        store.run(record, [ended(taken(store)[0], State.FAILED)])
        assert run_status.summary(store.connection, "r").state == "running"
        store.continue_all()
        assert run_status.status(store.connection, GetRun("r")).counts == {
            "failed": 1,
            "skipped": 149,
        }


def put(store, **fields):
    store.run(definitions.put, [schedule.check(Schedule("s", job=Job("t"), **fields))])


def seconds(events):
    return [int(event.id[-3:-1]) for event in events]


@pytest.mark.parametrize(
    ("misfire", "wanted"), [("skip", [50]), ("once", [40, 50]), ("catch_up", [20, 30, 40, 50])]
)
@pytest.mark.parametrize("timing_", [{"every": 10}, {"cron": "*/10 * * * * *"}])
def test_missed_ticks(store, timing_, misfire, wanted):
    with store.scratch():
        put(store, misfire=misfire, max_catch_up=3, **timing_)
        a_year = 365 * 86_400
        assert seconds(at(store, a_year + 55, missed_before=START + a_year + 45)) == wanted
        assert seconds(at(store, a_year + 70)) == [0, 10]


def test_a_tick_is_missed_if_it_is_a_minute_late_when_its_transaction_begins(store):
    """The server has run all along, but its clock has jumped or its database was away."""
    with store.scratch():
        put(store, every=10, misfire="skip")
        assert seconds(at(store, 3605, missed_before=START)) == [10, 20, 30, 40, 50, 0]


@pytest.mark.parametrize(
    ("overlap", "at_once", "afterwards", "states"),
    [
        ("allow", [20, 30], [], "succeeded queued queued"),
        ("skip", [], [], "succeeded skipped skipped"),
        ("queue", [], [20], "succeeded queued waiting"),
        ("replace", [20, 30], [], "succeeded cancelled queued"),
    ],
)
def test_overlap(store, overlap, at_once, afterwards, states):
    with store.scratch():
        put(store, every=10, overlap=overlap)
        (first,) = at(store, 10)
        assert seconds(at(store, 20) + at(store, 30)) == at_once
        store.run(record, [ended(first)])
        assert seconds(taken(store)) == afterwards
        found = [
            job_status.status(store.connection, schedule.tick_id("s", START + n))
            for n in (10, 20, 30)
        ]
        assert " ".join(status.state for status in found if status) == states


def test_a_schedule_that_cannot_fire_is_paused_and_stops_no_other(store):
    flow = WorkflowData("w", {"a": Step("t", after=["lost"])})
    broken = Schedule("broken", every=10, workflow=flow)
    with store.scratch():
        store.run(definitions.put, [Schedule("a", every=10, job=Job("t")), broken])
        put(store, every=10)
        assert sorted(event.id[:2] for event in at(store, 10)) == ["a@", "s@"]
        assert schedules.status(store.connection, "broken").paused
        assert next_due(store.connection) == START + 20


def test_a_fixed_delay_counts_from_the_end(store):
    with store.scratch():
        put(store, after_each=10)
        (first,) = at(store, 0)
        assert at(store, 25) == []
        store.run(record, [ended(first, State.FAILED)])
        assert (at(store, 34), seconds(at(store, 35))) == ([], [35])


def test_only_the_notices_that_still_matter_are_repeated(store):
    with store.scratch():
        store.run(record, [Copy(name, "t", "default", 4, 1, b"{}") for name in "ab"])
        for name in "abc":
            store.run(cancel.cancel_job, PickJob(name))
        store.run(notices.set_queue_paused, "q", True)
        store.run(record, [ended(Event("a", State.RUNNING, "default"), State.CANCELLED)])
        store.now, store.released = START + 2 * KEPT_SECONDS, []
        store.run(notices.repeat)
        assert sorted(n["name"] for n in json.loads(store.released[0].body)["notices"]) == [
            "b",
            "q",
        ]


def test_a_pause_holds_queued_ticks_and_a_replace_keeps_them(store):
    with store.scratch():
        put(store, every=10, overlap="replace")
        store.run(definitions.backfill, "s", [START - 30, START - 20, START - 10])
        assert seconds(taken(store)) == [30]
        (replacing,) = at(store, 10)
        store.run(definitions.set_paused, "s", True)
        store.run(record, [ended(replacing)])
        assert taken(store) == []
        store.run(definitions.set_paused, "s", False)
        assert seconds(taken(store)) == [40]


def test_a_second_executions_retry_does_not_end_a_step_twice(store):
    with store.scratch():
        first, _ = start(store, a=Step("t"), b=Step("t"), join=Step("t", after=["a", "b"]))
        store.run(record, [ended(first)])
        store.run(
            record, [PendingJob.of(Job("t"), "r/a", START, attempt=2, phase=1 << 31, body=b"{}")]
        )
        assert (store.released, job_status.status(store.connection, "r/a").state) == (
            [],
            "succeeded",
        )


@pytest.mark.parametrize(("backoff", "released"), [(1, []), (80_000, ["r/tidy"])])
def test_the_cancel_of_a_retrying_job_is_kept_and_holds_nothing_up_for_long(
    store, backoff, released
):
    with store.scratch():
        (event,) = start(store, a=Step("t"), tidy=Step("t", after="a", when="always"))
        event.retry_at = START + backoff
        store.run(record, [ended(event, State.RETRYING)])
        assert store.run(cancel.cancel_job, PickJob("r/a")).outcome == "pending"
        assert [event.id for event in taken(store)] == released
        store.now = START + 2 * KEPT_SECONDS
        store.run(notices.repeat)
        assert b"r/a" in store.released[0].body


def test_cancelled_items_free_no_place_and_a_cancelled_fan_out_does_not_succeed(store):
    with store.scratch():
        fan = Step("t", for_each=[0, 1, 2, 3], max_parallel=1, allow_failures=True)
        (first,) = start(store, fan=fan, child=Step("t", after="fan"))
        for job_id in ("r/fan/2", "r/fan"):
            store.run(cancel.cancel_job, PickJob(job_id))
            assert taken(store) == []
        store.run(record, [ended(first)])
        steps = run_status.status(store.connection, GetRun("r")).steps
        assert [step.state for step in steps] == ["cancelled", "skipped"]


def test_a_run_whose_ids_are_taken_is_refused(store):
    with store.scratch():
        store.run(record, [Copy("r/a", "t", "default", 4, 1, b"{}")])
        with pytest.raises(RequestFailed, match="a job has the id 'r/a'"):
            start(store, a=Step("t"))


@settings(max_examples=25)
@given(
    wants=st.lists(
        st.tuples(st.sets(st.sampled_from("abc"), min_size=1), st.integers(1, 3)), max_size=12
    ),
    data=st.data(),
)
def test_limits_are_never_passed_and_no_job_waits_beside_free_permits(store, wants, data):
    sizes = {"a": 1, "b": 2, "c": 3}
    keys = {str(n): keys for n, (keys, _) in enumerate(wants)}
    coming = [
        PendingJob.of(
            job := Job("t", id=str(n), priority=priority),
            job.id,
            START,
            phase=1 << 31,
            body=msgspec.json.encode(job),
            needs=msgspec.json.encode([Permit(key, sizes[key]) for key in sorted(keys[job.id])]),
        )
        for n, (_, priority) in enumerate(wants)
    ]
    with store.scratch():
        waiting, running = set(), []
        while coming or running:
            if coming and (not running or data.draw(st.booleans())):
                waiting.add(coming[-1].id)
                store.run(record, [coming.pop()])
            else:
                event = running.pop(data.draw(st.integers(0, len(running) - 1)))
                store.run(record, [ended(msgspec.structs.replace(event, granted=True))])
            for event in taken(store):
                waiting.remove(event.id)
                running.append(event)
            free = {
                key: size - sum(key in keys[e.id] for e in running) for key, size in sizes.items()
            }
            assert min(free.values()) >= 0
            assert all(any(free[key] == 0 for key in keys[job_id]) for job_id in waiting)


def test_a_duplicate_is_answered_with_the_end_and_not_with_a_retry(engine):
    engine.run(record, [pending("first", key="k")])
    (attempt,) = taken(engine)
    engine.run(record, [ended(attempt, State.RETRYING)])
    duplicate = pending("second", key="k")
    duplicate.properties = pack_properties({"reply_to": "me"})
    engine.run(record, [duplicate])
    attempt.attempt += 1
    engine.run(record, [ended(attempt)])
    assert [json.loads(reply.body)["state"] for reply in engine.released] == ["succeeded"]
