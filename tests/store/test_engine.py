"""The store's decisions, with a clock that the test sets, on both databases."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker_sched import RequestFailed, State
from broker_sched.engine import cancel, timers
from broker_sched.engine.record import Copy, Report, record
from broker_sched.engine.release import held
from broker_sched.engine.schedules import definitions
from broker_sched.engine.workflows import runs
from broker_sched.model import schedule, workflow
from broker_sched.model.job import Job
from broker_sched.model.limits import Permit
from broker_sched.model.schedule import Schedule
from broker_sched.model.times import moment
from broker_sched.model.workflow import Step, WorkflowData
from broker_sched.protocol.events import Event
from broker_sched.protocol.headers import read_job_headers
from broker_sched.protocol.notices import KEPT_SECONDS
from broker_sched.protocol.requests import Backfill, GetRun, PickJob
from broker_sched.store.queries import job_status, run_status
from tests.support.store import Bench

START = 1_800_000_000.0


@pytest.fixture
def bench(database_url):
    with Bench(database_url) as bench:
        bench.now = START
        yield bench


def taken(bench):
    """What was released since the last call, as the events of a worker that starts it."""
    messages, bench.released = bench.released, []
    found = []
    for message in (m for m in messages if m.exchange == "n.route"):
        marks, job_id = (
            read_job_headers(message.properties["headers"]),
            json.loads(message.body)["id"],
        )
        event = Event(job_id, State.RUNNING, "default", "t", marks.generation, 1, marks.restarts)
        found.append(msgspec.structs.replace(event, picked_at=1, started_at=1, admitted=True))
    return found


def ended(event, state=State.SUCCEEDED):
    fields = {"result": msgspec.Raw(b"[1, 2]")} if state == "succeeded" else {"reason": "exception"}
    return Report("w", msgspec.structs.replace(event, state=state, finished_at=2, **fields))


def at(bench, seconds, missed_before=0):
    bench.now = START + seconds
    bench.turn(timers.do_due, missed_before)
    return taken(bench)


def test_due_jobs_go_out_by_priority_and_then_by_time(bench):
    jobs = [Job("t", id=f"{p}-{n}", priority=p, delay=n) for n in (3, 1, 2, 9) for p in (2, 8)]
    with bench.scratch():
        rows = [held(j, j.id, START, phase=1 << 31, body=msgspec.json.encode(j)) for j in jobs]
        bench.turn(record, rows + rows)
        assert (at(bench, 0.999), timers.next_due(bench.connection)) == ([], START + 1)
        assert " ".join(event.id for event in at(bench, 3)) == "8-1 8-2 8-3 2-1 2-2 2-3"
        bench.turn(record, rows)
        assert at(bench, 3) == []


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
def test_no_step_is_released_early_twice_or_never(bench, flow, data):
    def state(name):
        return job_status.status(bench.connection, f"r/{name}").state

    def play(may_fail):
        pending, released = [], []
        while True:
            for event in taken(bench):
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
            bench.turn(record, batch + data.draw(st.lists(st.sampled_from(history), max_size=3)))

    with bench.scratch():
        history, succeeded = [], set()
        bench.turn(runs.submit, flow, workflow.check(flow))
        released = play(may_fail=True)
        run = run_status.run_status(bench.connection, GetRun("r"))
        assert run.state == ("succeeded" if succeeded == set(released) else "failed")
        for name, step in flow.steps.items():
            parents = {state(parent) for parent in step.after}
            must_run = step.when == "always" or (step.when == "succeeded") == (
                parents <= {"succeeded"}
            )
            assert state(name).is_final
            if step.when != "failed" or "skipped" not in parents:
                assert (state(name) != "skipped") == must_run
        bench.turn(runs.resume, "r")
        play(may_fail=False)
        assert run_status.run_summary(bench.connection, "r").state == "succeeded"


def test_skipping_a_long_chain_goes_on_in_later_turns(bench):
    steps = {str(n): Step("t", after=[str(n - 1)] if n else []) for n in range(150)}
    flow = WorkflowData("w", steps, id="r")
    with bench.scratch():
        bench.turn(runs.submit, flow, workflow.check(flow))
        bench.turn(record, [ended(taken(bench)[0], State.FAILED)])
        assert run_status.run_summary(bench.connection, "r").state == "running"
        at(bench, 0)
        assert run_status.run_status(bench.connection, GetRun("r")).counts == {
            "failed": 1,
            "skipped": 149,
        }


def put(bench, **fields):
    bench.turn(definitions.put, [schedule.check(Schedule("s", job=Job("t"), **fields))])


def seconds(events):
    return [int(event.id[-3:-1]) for event in events]


@pytest.mark.parametrize(
    ("misfire", "wanted"), [("skip", [50]), ("once", [40, 50]), ("catch_up", [20, 30, 40, 50])]
)
@pytest.mark.parametrize("timing_", [{"every": 10}, {"cron": "*/10 * * * * *"}])
def test_missed_ticks(bench, timing_, misfire, wanted):
    with bench.scratch():
        put(bench, misfire=misfire, max_catch_up=3, **timing_)
        a_year = 365 * 86_400
        assert seconds(at(bench, a_year + 55, missed_before=START + a_year + 45)) == wanted
        assert seconds(at(bench, a_year + 70)) == [0, 10]


@pytest.mark.parametrize(
    ("overlap", "at_once", "afterwards", "states"),
    [
        ("allow", [20, 30], [], "succeeded queued queued"),
        ("skip", [], [], "succeeded skipped skipped"),
        ("queue", [], [20], "succeeded queued waiting"),
        ("replace", [20, 30], [], "succeeded cancelled queued"),
    ],
)
def test_overlap(bench, overlap, at_once, afterwards, states):
    with bench.scratch():
        put(bench, every=10, overlap=overlap)
        (first,) = at(bench, 10)
        assert seconds(at(bench, 20) + at(bench, 30)) == at_once
        bench.turn(record, [ended(first)])
        assert seconds(taken(bench)) == afterwards
        found = [
            job_status.status(bench.connection, schedule.tick_id("s", START + n))
            for n in (10, 20, 30)
        ]
        assert " ".join(status.state for status in found if status) == states


def test_a_schedule_that_cannot_fire_is_paused_and_stops_no_other(bench):
    flow = WorkflowData("w", {"a": Step("t", after=["lost"])})
    broken = Schedule("broken", every=10, workflow=flow)
    with bench.scratch():
        bench.turn(definitions.put, [Schedule("a", every=10, job=Job("t")), broken])
        put(bench, every=10)
        assert sorted(event.id[:2] for event in at(bench, 10)) == ["a@", "s@"]
        assert definitions.status(bench.connection, "broken").paused
        assert timers.next_due(bench.connection) == START + 20


def test_a_fixed_delay_counts_from_the_end(bench):
    with bench.scratch():
        put(bench, after_each=10)
        (first,) = at(bench, 0)
        assert at(bench, 25) == []
        bench.turn(record, [ended(first, State.FAILED)])
        assert (at(bench, 34), seconds(at(bench, 35))) == ([], [35])


def test_only_the_notices_that_still_matter_are_repeated(bench):
    with bench.scratch():
        bench.turn(record, [Copy(name, "t", "default", 4, 1, b"{}") for name in "ab"])
        for name in "abc":
            bench.turn(cancel.cancel_job, PickJob(name))
        bench.turn(cancel.set_paused, "q", True)
        bench.turn(record, [ended(Event("a", State.RUNNING, "default"), State.CANCELLED)])
        bench.now, bench.released = START + 2 * KEPT_SECONDS, []
        bench.turn(cancel.repeat_notices)
        assert sorted(n["name"] for n in json.loads(bench.released[0].body)["notices"]) == [
            "b",
            "q",
        ]


def test_a_pause_holds_the_line_and_a_replace_keeps_it(bench):
    with bench.scratch():
        put(bench, every=10, overlap="replace")
        bench.turn(definitions.backfill, Backfill("s", moment(START - 30), moment(START)))
        assert seconds(taken(bench)) == [30]
        (replacing,) = at(bench, 10)
        bench.turn(definitions.set_paused, "s", True)
        bench.turn(record, [ended(replacing)])
        assert taken(bench) == []
        bench.turn(definitions.set_paused, "s", False)
        assert seconds(taken(bench)) == [40]


def start(bench, **steps):
    flow = WorkflowData("w", steps, id="r")
    bench.turn(runs.submit, flow, workflow.check(flow))
    return taken(bench)


def test_a_second_executions_retry_does_not_end_a_step_twice(bench):
    with bench.scratch():
        first, _ = start(bench, a=Step("t"), b=Step("t"), join=Step("t", after=["a", "b"]))
        bench.turn(record, [ended(first)])
        bench.turn(record, [held(Job("t"), "r/a", START, attempt=2, phase=1 << 31, body=b"{}")])
        assert (bench.released, job_status.status(bench.connection, "r/a").state) == (
            [],
            "succeeded",
        )


@pytest.mark.parametrize(("backoff", "released"), [(1, []), (80_000, ["r/tidy"])])
def test_the_cancel_of_a_retrying_job_is_kept_and_holds_nothing_up_for_long(
    bench, backoff, released
):
    with bench.scratch():
        (event,) = start(bench, a=Step("t"), tidy=Step("t", after="a", when="always"))
        event.retry_at = START + backoff
        bench.turn(record, [ended(event, State.RETRYING)])
        assert bench.turn(cancel.cancel_job, PickJob("r/a")).outcome == "pending"
        assert [event.id for event in taken(bench)] == released
        bench.now = START + 2 * KEPT_SECONDS
        bench.turn(cancel.repeat_notices)
        assert b"r/a" in bench.released[0].body


def test_cancelled_items_free_no_place_and_a_cancelled_fan_out_does_not_succeed(bench):
    with bench.scratch():
        fan = Step("t", for_each=[0, 1, 2, 3], max_parallel=1, allow_failures=True)
        (first,) = start(bench, fan=fan, child=Step("t", after="fan"))
        for job_id in ("r/fan/2", "r/fan"):
            bench.turn(runs.cancel_job_or_fan_out, PickJob(job_id))
            assert taken(bench) == []
        bench.turn(record, [ended(first)])
        steps = run_status.run_status(bench.connection, GetRun("r")).steps
        assert [step.state for step in steps] == ["cancelled", "skipped"]


def test_a_run_whose_ids_are_taken_is_refused(bench):
    with bench.scratch():
        bench.turn(record, [Copy("r/a", "t", "default", 4, 1, b"{}")])
        with pytest.raises(RequestFailed, match="a job has the id 'r/a'"):
            start(bench, a=Step("t"))


@settings(max_examples=25)
@given(
    wants=st.lists(
        st.tuples(st.sets(st.sampled_from("abc"), min_size=1), st.integers(1, 3)), max_size=12
    ),
    data=st.data(),
)
def test_limits_are_never_passed_and_no_job_waits_beside_free_slots(bench, wants, data):
    sizes = {"a": 1, "b": 2, "c": 3}
    keys = {str(n): keys for n, (keys, _) in enumerate(wants)}
    coming = [
        held(
            *(job := Job("t", id=str(n), priority=priority), job.id, START),
            phase=1 << 31,
            body=msgspec.json.encode(job),
            needs=msgspec.json.encode([Permit(key, sizes[key]) for key in sorted(keys[job.id])]),
        )
        for n, (_, priority) in enumerate(wants)
    ]
    with bench.scratch():
        waiting, running = set(), []
        while coming or running:
            if coming and (not running or data.draw(st.booleans())):
                waiting.add(coming[-1].id)
                bench.turn(record, [coming.pop()])
            else:
                event = running.pop(data.draw(st.integers(0, len(running) - 1)))
                bench.turn(record, [ended(msgspec.structs.replace(event, granted=True))])
            for event in taken(bench):
                waiting.remove(event.id)
                running.append(event)
            free = {
                key: size - sum(key in keys[e.id] for e in running) for key, size in sizes.items()
            }
            assert min(free.values()) >= 0
            assert all(any(free[key] == 0 for key in keys[job_id]) for job_id in waiting)
