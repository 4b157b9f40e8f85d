from types import SimpleNamespace

import pytest

from tests.faults import checker
from tests.faults.checker import Execution
from tests.faults.history import History, Purge, Restore


def row(job_id, state="succeeded", **values):
    usual = {"task": "plain", "attempt": 1, "result": f'"{job_id}"', "is_fan_out": False}
    unset = dict.fromkeys(["reason", "run_id", "released_at", "tick"])
    return SimpleNamespace(id=job_id, state=state, **usual | unset | values)


def test_the_checker_sees_each_kind_of_breach():
    jobs = {name: ({"task": "plain", "delay": 1}, 0) for name in ("early", "twice", "wrong")}
    load = SimpleNamespace(jobs=jobs, runs=["r"], unconfirmed=(), began=0, ended=3)
    executions = [
        Execution("early", "plain", 1, None, 0.5, 1),
        *(Execution("twice", "plain", 1, None, start, 9) for start in (2, 3)),
        Execution("wrong", "plain", 1, None, 2, 3),
        Execution("wrong", "plain", 2, None, 4, 5),
        *(Execution(job, "step", 1, ["r", "side"], 2, 3) for job in "st"),
        *(Execution(f"r{n}", "twenty.a.second", 1, None, 4, 4) for n in range(21)),
        *(Execution(f"l{n}", "two.at.once", 1, None, 4, 5) for n in range(3)),
    ]
    rows = [row("early"), row("twice"), row("wrong", "failed"), row("ghost")]
    history = History(windows=[(20, 30)])
    verdict = checker.check(load, executions, {r.id: r for r in rows}, {}, history)
    assert verdict.breaches["limit overshot with no fault"] == ["l2", "r20"]
    assert verdict.breaches.keys() == {
        "started early",
        "wrong outcome",
        "ran, but not in the store",
        "final in the store, but it never ended",
        "run not succeeded",
        "started before a parent ended",
        "step never ran",
        "step with several jobs",
        "ran on after its last attempt",
        "tick without exactly one job",
        "duplicate with no fault",
        "limit overshot with no fault",
    }


DONE, QUEUED, SCHEDULED = row("a"), row("a", "queued"), row("a", "scheduled")
LOST = row("a", "failed", reason="lost")


def purged(job_id):
    return History(purges=[Purge(at=5, certain={job_id}, possible={job_id})])


def restored(backup, discarded):
    return History(restores=[Restore({"a": backup} if backup else {}, {"a": discarded}, {})])


@pytest.mark.parametrize(
    ("history", "started_at", "at_the_end", "breaches"),
    [
        (History(), None, LOST, {"lost"}),
        (purged("a"), None, LOST, set()),
        (purged("a"), None, QUEUED, {"lost", "purged, but not shown as lost"}),
        (purged("a"), 6, DONE, {"came back after a purge"}),
        (History(purges=[Purge(5, set(), {"b"})]), None, LOST, {"lost"}),
        (restored(QUEUED, DONE), 2, LOST, set()),
        (restored(None, DONE), 2, None, set()),
        (restored(None, SCHEDULED), None, None, set()),
        (restored(SCHEDULED, DONE), 2, LOST, {"lost"}),  # It must be released again.
        (restored(None, QUEUED), None, None, {"lost"}),  # The broker still had it.
        (History(), 0.5, DONE, {"started early"}),
        (History(jumps=[(0.2, 3)]), 0.5, DONE, set()),
        (History(jumps=[(2, 3)]), 0.5, DONE, {"started early"}),
    ],
)
def test_a_fault_excuses_only_what_it_can_cause(history, started_at, at_the_end, breaches):
    jobs = {"a": ({"task": "plain", "delay": 1}, 0)}
    load = SimpleNamespace(jobs=jobs, runs=[], unconfirmed=(), began=0, ended=0)
    ran = [Execution("a", "plain", 1, None, started_at, started_at + 1)] if started_at else []
    rows = {"a": at_the_end} if at_the_end else {}
    assert checker.check(load, ran, rows, {}, history).breaches.keys() == breaches
