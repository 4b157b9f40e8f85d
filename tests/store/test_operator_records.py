"""What the store keeps for operators: logs, figures by task, selections and the audit log."""

import time

import pytest
from msgspec.structs import replace

from broker_sched import State
from broker_sched.engine import bulk, workers
from broker_sched.engine.record import record
from broker_sched.engine.schedules import definitions
from broker_sched.engine.workflows import runs
from broker_sched.model.job import Job
from broker_sched.model.job_log import Line, Log
from broker_sched.model.outcome import Progress
from broker_sched.model.schedule import Schedule
from broker_sched.model.task_figures import HOUR, MINUTE, RUN_TIME, Tally, bucket_of
from broker_sched.model.workflow import Step, WorkflowData
from broker_sched.protocol.events import Event
from broker_sched.protocol.requests import Filter, ListAudit
from broker_sched.store.queries import (
    audit,
    job_logs,
    job_status,
    jobs,
    run_outline,
    schedules,
    search,
    task_stats,
)
from broker_sched.store.rows import Copy, Report
from broker_sched.store.schema import job_logs as log_table
from tests.support.store import START, ended, start, taken

RUNNING = Event("j", State.RUNNING, "default", "t", picked_at=1, started_at=1)


def logged(*messages, **fields):
    lines = [Line(1, "INFO", "app", message) for message in messages]
    return Report("w", replace(RUNNING, log=Log(lines, 0, []), **fields))


def logs(store):
    return [
        (log.attempt, log.was_interrupted, [line.message for line in log.lines])
        for log in job_logs.read(store.connection, "j")
    ]


def test_the_longest_log_of_each_attempt_stands_in_any_order_and_is_masked(engine):
    engine.run(record, [logged("a", "token=t\0"), logged("a"), logged("b", attempt=2)])
    engine.run(record, [logged("a")])
    assert logs(engine) == [(1, False, ["a", "token=***"]), (2, False, ["b"])]
    jobs.remove(engine.connection, ["j"])
    assert engine.connection.execute(log_table.select()).all() == []


def test_a_progress_message_is_masked_as_a_text(engine):
    progress = Progress(1, 2, "Basic validation")
    engine.run(record, [Report("w", replace(RUNNING, progress=progress))])
    assert job_status.status(engine.connection, "j").progress == progress


def test_only_the_latest_starts_keep_their_logs(engine):
    for restarts in range(50):
        engine.run(record, [logged(str(restarts), restarts=restarts)])
    assert len(engine.connection.execute(log_table.select()).all()) == job_logs.MOST_KEPT
    assert logs(engine)[-1] == (1, False, ["49"])


@pytest.mark.parametrize("worker_is_missed", [False, True])
def test_an_interrupted_start_stays_on_record(engine, worker_is_missed):
    engine.run(record, [logged("began")])
    if worker_is_missed:
        engine.run(workers.requeue_jobs_of_lost_workers)
        assert logs(engine) == [(1, True, ["began"])]
    handed_back = Report("v", Event("j", State.QUEUED, "default", "t", restarts=1))
    engine.run(record, [handed_back, logged("again", restarts=1)])
    engine.run(record, [handed_back])
    assert logs(engine) == [(1, True, ["began"]), (1, False, ["again"])]


def test_a_selection_does_not_take_in_a_newer_job_with_the_same_seq(engine):
    engine.run(record, [Copy("old", "t", "default", 4, START, b"{}")])
    selection = search.select(engine.connection, Filter(), [None], search.IS_UNFINISHED)
    assert search.ids_of(engine.connection, *selection) == ["old"]
    jobs.remove(engine.connection, ["old"])
    engine.run(record, [Copy("new", "t", "default", 4, START + 1, b"{}")])
    assert search.ids_of(engine.connection, *selection) == []


def test_too_many_jobs_make_no_selection(engine, monkeypatch):
    monkeypatch.setattr(search, "MOST_SELECTED", 2)
    selections = []
    for name in "abc":
        engine.run(record, [Copy(name, "t", "default", 4, START, b"{}")])
        selections.append(search.select(engine.connection, Filter(), [None], search.IS_UNFINISHED))
    assert [each and len(each.seqs) for each in selections] == [1, 2, None]


@pytest.mark.parametrize("is_workflow", [False, True])
def test_a_tick_that_runs_again_counts_for_overlap(engine, is_workflow):
    work = {"workflow": WorkflowData("w", {"a": Step("t")})} if is_workflow else {"job": Job("t")}
    engine.run(definitions.put, [Schedule("s", every=86_400, overlap="skip", **work)])
    (first,) = engine.run(definitions.trigger, "s")
    engine.run(record, [ended(event, State.FAILED) for event in taken(engine)])
    if is_workflow:
        engine.run(runs.resume, first)
    else:
        engine.run(bulk.replay_chunk, Filter(), State.FAILED, None)
    (again,) = taken(engine)
    engine.run(definitions.trigger, "s")
    assert taken(engine) == []
    engine.run(record, [ended(again)])
    engine.run(definitions.trigger, "s")
    assert len(taken(engine)) == 1
    assert [schedules.names_with_task(engine.connection, t, 5) for t in ("t", "%")] == [["s"], []]


def test_an_outline_has_every_step_also_a_purged_one(engine):
    fan = Step("t", after=["a"], for_each=[1, 2])
    first, other = sorted(start(engine, a=Step("t"), b=Step("t"), fan=fan), key=lambda e: e.id)
    engine.run(record, [ended(first), ended(other, State.FAILED)])
    jobs.remove(engine.connection, ["r/b"])
    steps = run_outline.read(engine.connection, "r").steps
    assert [(s.name, s.stored_state, s.after, s.items) for s in steps] == [
        ("a", "succeeded", [], None),
        ("b", None, [], None),
        ("fan", "running", ["a"], {"queued": 2}),
    ]


def test_a_cancel_of_many_says_what_became_of_each_and_shows_on_a_running_job(engine):
    engine.run(record, [Copy("sent", "t", "default", 4, START, b"{}"), Report("w", RUNNING)])
    assert not job_status.status(engine.connection, "j").is_cancelling
    changed = engine.run(bulk.cancel_chunk, Filter(), None, None).changed
    assert changed == {"sent": "pending", "j": "already_started"}
    assert job_status.status(engine.connection, "j").is_cancelling
    engine.run(record, [ended(RUNNING)])
    assert not job_status.status(engine.connection, "j").is_cancelling


def test_figures_by_task_add_up_over_their_window_and_are_pruned(engine):
    now = int(START)
    counts = {
        Tally(MINUTE, "succeeded", "t", now, 0): 9,
        Tally(MINUTE, "succeeded", "t", now - 3 * HOUR, 0): 100,
        Tally(MINUTE, "failed", "other", now, 0): 1,
        Tally(MINUTE, RUN_TIME, "t", now, bucket_of(0.1)): 9,
        Tally(MINUTE, RUN_TIME, "t", now, bucket_of(10)): 1,
        Tally(HOUR, "retrying", "t", now - 100 * HOUR, 0): 4,
    }
    for _ in range(2):
        task_stats.add(engine.connection, counts)
    hour = task_stats.read(engine.connection, "t", HOUR, now)
    assert (hour.succeeded, hour.failed, hour.series[-1].succeeded) == (18, 0, 18)
    assert (hour.run_time.p50, hour.run_time.p99) == pytest.approx((0.1, 10), rel=0.1)
    windows = [task_stats.read(engine.connection, "t", n * HOUR, now) for n in (24, 168)]
    assert [(each.retried, len(each.series)) for each in windows] == [(0, 24), (8, 56)]
    assert task_stats.summaries(engine.connection, now)["other"].failed == 2
    assert [task_stats.remove_some_old(engine.connection, now) for _ in range(2)] == [1, 0]


def test_the_audit_log_takes_any_text_and_is_paged_and_pruned(engine):
    for change in ("first", "second \0 \ud800 password=pw"):
        audit.add(engine.connection, "me", change)
    audit.add(engine.connection, "the rescuer", "mended", is_repair=True)
    page = audit.page(engine.connection, ListAudit(limit=1))
    assert page.entries[0].change == "second \\0 \\ud800 password=***"
    rest = audit.page(engine.connection, ListAudit(cursor=page.cursor))
    assert ([entry.change for entry in rest.entries], rest.cursor) == (["first"], None)
    assert audit.remove_some_before(engine.connection, time.time() - 60) == 0
    assert audit.remove_some_before(engine.connection, time.time() + 60) == 3
