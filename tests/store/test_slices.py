"""No transaction grows with a user's input, and what is cut into slices is never shown as final."""

import msgspec
import pytest
import sqlalchemy as sa

from broker_sched import RequestFailed, State
from broker_sched.engine import bulk, cancel, follow_up, retention, timers
from broker_sched.engine.record import record
from broker_sched.engine.schedules import definitions
from broker_sched.engine.workflows import preparing, runs
from broker_sched.model.continuation import SUBJECT_TYPES, Continuation, Kind
from broker_sched.model.job import Job
from broker_sched.model.limits import Permit
from broker_sched.model.schedule import Schedule, tick_id
from broker_sched.model.workflow import Step, WorkflowData
from broker_sched.protocol.requests import Filter, GetRun, PickJob
from broker_sched.store import schema
from broker_sched.store.queries import continuations, run_status, search
from tests.support.store import START, at, ended, pending, start, taken

SLICE = 5
MANY = 60


@pytest.fixture
def store(engine):
    engine.budget = {"slice_rows": SLICE, "rows": 2 * SLICE}
    return engine


def status(store):
    return run_status.status(store.connection, GetRun("r"))


def count(store, table):
    return store.connection.scalar(sa.select(sa.func.count()).select_from(table))


def in_slices(store, measure):
    """Goes on with the stored work. Returns by how much each transaction changed the measure."""
    changes, before = [], measure()
    while store.run(follow_up.resume):
        changes.append(abs(measure() - before))
        before = measure()
    return changes


def is_sliced(changes):
    return len(changes) > 3 and 0 < max(changes) <= 2 * SLICE


def test_a_large_run_is_stored_in_slices_and_starts_only_when_it_is_whole(store):
    flow = WorkflowData("w", {str(n): Step("t") for n in range(MANY)}, id="r")
    store.run(runs.submit, preparing.plan(flow, SLICE))

    def progress():
        assert not store.released or count(store, schema.steps) == MANY
        return count(store, schema.steps) + len(store.released)

    assert is_sliced(in_slices(store, progress))
    assert status(store).counts == {"queued": MANY}


@pytest.mark.parametrize("outcome", [State.SUCCEEDED, State.FAILED])
def test_the_children_of_a_wide_step_start_or_are_skipped_in_slices(store, outcome):
    (root,) = start(store, root=Step("t"), **{str(n): Step("t", after="root") for n in range(MANY)})
    store.run(record, [ended(root, outcome)])

    def waiting():
        run = status(store)
        assert run.state == "running" or "waiting" not in run.counts
        return run.counts.get("waiting", 0)

    assert is_sliced(in_slices(store, waiting))
    assert status(store).counts["queued" if outcome == "succeeded" else "skipped"] == MANY


@pytest.mark.parametrize("is_fan_out", [False, True])
def test_a_shared_result_is_joined_to_a_few_bodies_at_a_time(engine, is_fan_out):
    engine.budget = {"size": 25_000}
    takes = {"task": "t", "args": [{"$result": "root"}]}
    steps = {str(n): Step(**takes) for n in range(20)}
    if is_fan_out:
        steps = {"each": Step(**takes, for_each=list(range(20)))}
    (root,) = start(engine, root=Step("t"), **steps)
    report = ended(root)
    report.event.result = msgspec.Raw(b'"%b"' % (b"x" * 10_000))
    engine.run(record, [report])
    assert max(len(engine.released), *in_slices(engine, lambda: len(engine.released))) <= 3
    assert len(taken(engine)) == 20


def test_a_fan_out_that_is_made_in_slices_keeps_its_order_and_its_max_parallel(store):
    running = start(store, each=Step("t", for_each=list(range(MANY)), max_parallel=7))
    order = []
    while running:
        assert len(running) <= 7
        order.append(running[0].id)
        store.run(record, [ended(running.pop(0))])
        store.continue_all()
        running += taken(store)
    assert order == [f"r/each/{n}" for n in range(MANY)]
    assert status(store).state == "succeeded"


@pytest.mark.parametrize("is_fan_out", [False, True])
def test_a_large_cancel_goes_on_in_slices_and_the_run_ends_last(store, is_fan_out):
    if is_fan_out:
        start(store, each=Step("t", for_each=list(range(MANY)), delay=60))
        store.run(cancel.cancel_job, PickJob("r/each"))
    else:
        start(store, **{str(n): Step("t", delay=60) for n in range(MANY)})
        store.run(cancel.cancel_run, "r")

    def scheduled():
        run = status(store)
        assert run.state == "running" or "scheduled" not in run.counts
        return run.counts.get("scheduled", 0)

    assert is_sliced(in_slices(store, scheduled))
    assert (status(store).state.is_final, list(status(store).counts)) == (True, ["cancelled"])


def test_a_run_that_is_cancelled_while_it_is_stored_can_be_resumed_whole(store):
    flow = WorkflowData("w", {str(n): Step("t") for n in range(MANY)}, id="r")
    store.run(runs.submit, preparing.plan(flow, SLICE))
    assert store.run(cancel.cancel_run, "r").outcome == "cancelled"
    store.continue_all()
    assert (status(store).state, status(store).counts) == ("cancelled", {"cancelled": MANY})
    store.run(runs.resume, "r")
    assert is_sliced(in_slices(store, lambda: status(store).counts.get("cancelled", 0)))
    assert len(taken(store)) == MANY


def test_the_wait_queues_of_cancelled_jobs_are_cleared_in_slices(store):
    shared = Permit("shared", 1)
    store.run(record, [pending("holder", shared)])
    (holder,) = taken(store)
    store.run(record, [pending(str(n), shared, Permit(f"per {n}", 1)) for n in range(MANY)])
    store.continue_all()
    store.run(bulk.cancel_chunk, Filter(), State.WAITING, None)
    store.run(record, [pending("next", shared), ended(holder)])
    assert is_sliced(in_slices(store, lambda: count(store, schema.lines)))
    assert [event.id for event in taken(store)] == ["next"]


def test_an_old_run_disappears_at_once_and_is_removed_in_slices(store):
    steps = {str(n): Step("t") for n in range(MANY)}
    store.run(record, [ended(event) for event in start(store, **steps)])
    store.continue_all()
    store.run(retention.remove_some_ended_before, State.SUCCEEDED, START + 1)
    assert count(store, schema.runs) == 0
    with pytest.raises(RequestFailed, match="being removed"):
        start(store, **steps)
    assert is_sliced(in_slices(store, lambda: count(store, schema.jobs)))
    assert count(store, schema.jobs) == count(store, schema.steps) == 0


def test_many_missed_ticks_fire_in_slices_and_in_order(store):
    schedule = Schedule("s", every=1, job=Job("t"), misfire="catch_up", max_catch_up=MANY)
    store.run(definitions.put, [schedule])
    fired = at(store, 1000, missed_before=START + 1000)
    assert is_sliced(in_slices(store, lambda: len(store.released)))
    ids = [event.id for event in fired + taken(store)]
    assert (len(ids), ids) == (MANY + 1, sorted(ids))


def test_a_small_run_does_not_wait_for_a_large_one(store):
    for run_id, size in (("a", MANY), ("b", 3 * SLICE)):
        flow = WorkflowData("w", {str(n): Step("t") for n in range(size)}, id=run_id)
        store.run(runs.submit, preparing.plan(flow, SLICE))
    position = follow_up.START
    while not store.released:
        position = store.run(follow_up.resume, position)
    assert taken(store)[0].id == "b/0"


@pytest.mark.parametrize("workflow", [None, WorkflowData("w", {"a": Step("t")})])
def test_cancelled_ticks_do_not_start_before_their_schedule_has_heard_of_it(store, workflow):
    job = None if workflow else Job("t")
    store.run(
        definitions.put, [Schedule("s", every=1, job=job, workflow=workflow, overlap="queue")]
    )
    store.now = START + 1
    store.run(timers.run_due, 0)
    store.continue_all()
    (first,) = taken(store)
    for second in range(2, MANY):
        at(store, second)
    waiting = [tick_id("s", START + second) for second in range(2, MANY)]

    def cancel_all_but_the_last(work):
        for its_id in waiting[:-1]:
            if workflow:
                cancel.cancel_run(work, its_id)
            else:
                cancel.cancel_job(work, PickJob(its_id))

    store.run(cancel_all_but_the_last)
    store.budget = {}
    store.run(record, [ended(first)])
    released = at(store, MANY)
    store.continue_all()
    assert [event.id.removesuffix("/a") for event in released + taken(store)] == waiting[-1:]


@pytest.mark.parametrize("is_fan_out", [False, True])
def test_a_cancel_of_large_jobs_changes_few_at_a_time(engine, is_fan_out):
    large = {"args": ["x" * 900_000], "delay": 99}
    steps = {"a": Step("t", for_each=list(range(20)), **large)}
    start(engine, **(steps if is_fan_out else {str(n): Step("t", **large) for n in range(20)}))

    def scheduled():
        return search.count(engine.connection, Filter(), State.SCHEDULED, sa.true())

    engine.run(bulk.cancel_chunk, Filter(), State.SCHEDULED, None)
    assert scheduled() == 15
    if is_fan_out:
        engine.run(cancel.cancel_job, PickJob("r/a"))
    else:
        engine.run(cancel.cancel_run, "r")
    assert scheduled() >= 5
    assert (max(in_slices(engine, scheduled)), scheduled()) == (5, 0)


def leave_work(store, *subjects):
    """Stores a continuation for each, which will find nothing to do."""
    left = [Continuation(subject=each, kind=Kind.START_STEPS) for each in subjects]
    continuations.add(store.connection, left)


def test_a_stream_of_new_runs_keeps_no_older_one_from_its_turn(store):
    leave_work(store, *(f"run {number:03}" for number in range(5)))
    position = follow_up.START
    for number in range(5, 15):
        leave_work(store, f"run {number:03}")
        position = store.run(follow_up.resume, position)
    assert not continuations.is_any_left(store.connection, "run 000")


@pytest.mark.parametrize("many", ["run", "job"])
def test_a_backlog_of_one_type_of_subject_holds_up_no_other_type(store, many):
    leave_work(store, *(f"{many} {number}" for number in range(MANY)))
    leave_work(store, *[f"{each} z" for each in SUBJECT_TYPES] * 3)
    position = follow_up.START
    for _ in range(3 * len(SUBJECT_TYPES)):
        position = store.run(follow_up.resume, position)
    assert continuations.types_with_work(store.connection) == {many}
    assert count(store, schema.continuations) == MANY
