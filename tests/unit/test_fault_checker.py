from types import SimpleNamespace

from tests.faults import checker
from tests.faults.checker import Execution


def test_the_checker_sees_each_kind_of_breach():
    def row(job_id, state="succeeded", task="plain"):
        values = {"attempt": 1, "result": f'"{job_id}"', "reason": None, "is_fan_out": False}
        return SimpleNamespace(id=job_id, state=state, task=task, **values)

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
    verdict = checker.check(load, executions, {r.id: r for r in rows}, {}, [(20, 30)])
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
