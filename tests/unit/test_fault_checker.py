import json
from types import SimpleNamespace

import pytest

from tests.faults import checker
from tests.faults.checker import Execution
from tests.faults.history import History, Purge, Restore


def row(job_id, state="succeeded", **values):
    usual = {"task": "plain", "attempt": 1, "result": f'"{job_id}"', "is_fan_out": False}
    unset = dict.fromkeys(
        ["reason", "run_id", "released_at", "tick", "submitted_at", "finished_at"]
    )
    return SimpleNamespace(id=job_id, state=state, **usual | unset | values)


def load_of(**values):
    nothing = {
        "jobs": {},
        "runs": [],
        "functions": {},
        "bursts": {},
        "broadcasts": {},
        "rolled_back": set(),
    }
    return SimpleNamespace(**nothing | {"unconfirmed": (), "began": 0, "ended": 0} | values)


def test_the_checker_sees_each_kind_of_breach():
    jobs = {name: ({"task": "plain", "delay": 1}, 0) for name in ("early", "twice", "wrong")}
    load = load_of(jobs=jobs, runs=["r"], rolled_back={"twice"}, ended=3)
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
        "ran after a rollback",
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


def restored(backup, discarded, then_purged=None):
    history = purged(then_purged) if then_purged else History()
    history.restores.append(Restore({"a": backup} if backup else {}, {"a": discarded}, {}))
    return history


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
        (restored(None, QUEUED, then_purged="a"), None, None, set()),
        (restored(QUEUED, QUEUED, "a"), None, None, {"lost", "purged, but not shown as lost"}),
        (purged("a"), None, None, {"lost", "purged, but not shown as lost"}),
        (History(), 0.5, DONE, {"started early"}),
        (History(jumps=[(0.2, 3)]), 0.5, DONE, set()),
        (History(jumps=[(2, 3)]), 0.5, DONE, {"started early"}),
    ],
)
def test_a_fault_excuses_only_what_it_can_cause(history, started_at, at_the_end, breaches):
    jobs = {"a": ({"task": "plain", "delay": 1}, 0)}
    load = load_of(jobs=jobs)
    ran = [Execution("a", "plain", 1, None, started_at, started_at + 1)] if started_at else []
    rows = {"a": at_the_end} if at_the_end else {}
    assert checker.check(load, ran, rows, {}, history).breaches.keys() == breaches


@pytest.mark.parametrize(
    ("options", "version", "start", "end", "is_lost"),
    [
        ({"debounce": 1}, 1, 6, 7, True),
        ({"debounce": 1}, 2, 6, 7, False),
        ({"unique": "unstarted"}, 1, 4, 7, True),
        ({"unique": "unstarted"}, 1, 6, 7, False),
        ({"unique": "unfinished"}, 1, 3, 4, True),
        ({"unique": "unfinished"}, 1, 4, 7, False),
    ],
)
def test_the_last_submit_of_a_key_must_be_served(options, version, start, end, is_lost):
    load = load_of(bursts={"k": [({"id": "b", "args": ["k", 2]} | options, 5)]})
    ran = [Execution("a", "versioned", 1, ["k", version], start, end)]
    breaches = checker.check(load, ran, {"a": DONE}, {}, History()).breaches
    assert breaches == ({"last submit of a key lost": ["b"]} if is_lost else {})


LOST_SHARD = {"state": "failed", "reason": "lost", "finished_at": 130}


@pytest.mark.parametrize(
    ("processes", "second", "fault", "breaches"),
    [
        ([1, 2], {}, (0, 1), set()),
        ([1, 1], {}, (0, 1), {"shard on the wrong worker"}),
        ([1], {}, (0, 1), {"broadcast not whole", "final in the store, but it never ended"}),
        ([1], LOST_SHARD, (0, 1), {"lost"}),
        ([1], LOST_SHARD, (89, 90), set()),
    ],
)
def test_each_shard_runs_on_its_worker_unless_a_fault_took_that(processes, second, fault, breaches):
    ran = [
        Execution(f"s{n}", "shard", 1, ["r", pid, n, 2], 101, 102)
        for n, pid in enumerate(processes)
    ]
    rows = {"s0": row("s0"), "s1": row("s1", task="shard", run_id="r", **second)}
    runs = {"r": second.get("state", "succeeded")}
    verdict = checker.check(load_of(broadcasts={"r": 100}), ran, rows, runs, History([fault]))
    assert verdict.breaches.keys() == breaches


@pytest.mark.parametrize(
    ("fault", "breaches"),
    [((99, 130), set()), ((99, 105), {"broadcast not whole"}), ((0, 50), {"broadcast not whole"})],
)
def test_a_whole_broadcast_fails_only_in_a_fault_that_silences_a_worker(fault, breaches):
    ran = [Execution("s", "shard", 1, ["r", 1, 0, 1], 129, 130)]
    load, rows = load_of(broadcasts={"r": 100}), {"s": row("s", task="shard", run_id="r")}
    verdict = checker.check(load, ran, rows, {"r": "failed"}, History(windows=[fault]))
    assert verdict.breaches.keys() == breaches


@pytest.mark.parametrize(
    ("names", "chain", "payloads", "breaches"),
    [
        ("abccde", "12345", [1, 2], set()),
        ("abcbcde", "12345", [1, 2], {"a finished step ran again"}),
        ("abcde", "12x45", [1, 2], {"a journal mixes executions"}),
        ("abcde", "12345", [1, 1], {"signal lost or doubled"}),
    ],
)
def test_a_function_repeats_only_the_step_under_way(names, chain, payloads, breaches):
    ran = [
        Execution("f", "lasting", 1, [n, list("12345")[: "abcde".index(n)]], 3 * at, 3 * at + 1)
        for at, n in enumerate(names)
    ]
    rows = {"f": row("f", task="lasting", result=json.dumps([list(chain), payloads]))}
    verdict = checker.check(load_of(functions={"f": 0}), ran, rows, {}, History([(0, 3)]))
    assert verdict.breaches.keys() == breaches


@pytest.mark.parametrize(("submitted_at", "is_excused"), [(2, True), (4, False)])
def test_a_child_that_ran_twice_is_judged_from_its_submit(submitted_at, is_excused):
    executions = [Execution("a", "batched", 1, None, start, 7) for start in (5, 6)]
    rows = {"a": row("a", submitted_at=submitted_at)}
    verdict = checker.check(load_of(), executions, rows, {}, History(windows=[(1, 3)]))
    assert ("duplicate with no fault" not in verdict.breaches) == is_excused
