"""Short runs of the fault suite. `make faults` is the long one."""

import math
import signal
import time
from types import SimpleNamespace

import pytest

from tests.faults import checker, injectors, scenario
from tests.faults.checker import Execution
from tests.faults.deployment import Deployment
from tests.support.cluster import cluster
from tests.support.lab import RABBITMQ, Lab, until

pytestmark = pytest.mark.timeout(600)


def on_the_shared_broker(lab):
    return Deployment(lab, [SimpleNamespace(url=lab.url)])


def test_with_no_fault_nothing_runs_twice_and_no_limit_is_overshot(lab):
    verdict = scenario.run(on_the_shared_broker(lab), [], jobs=1000)
    assert not verdict.breaches
    assert verdict.figures["duplicate executions"] == verdict.figures["overshot limits"] == 0


def test_nothing_is_lost_on_one_node(private_broker, tmp_path):
    chosen = [
        injectors.kill_worker,
        injectors.fill_disk,
        injectors.kill_server,
        injectors.kill_broker,
    ]
    with private_broker() as node, Lab(node.url, tmp_path) as lab:
        assert not scenario.run(Deployment(lab, [node]), chosen, jobs=1000, rate=50).breaches


@pytest.mark.slow
def test_nothing_is_lost_on_a_cluster(postgres, tmp_path):
    chosen = [injectors.kill_broker, injectors.restart_postgres, injectors.cut_connections]
    with cluster(tmp_path, RABBITMQ) as nodes, Lab(nodes[0].url, tmp_path) as lab:
        assert not scenario.run(
            Deployment(lab, nodes, postgres), chosen, jobs=500, rate=30
        ).breaches


@pytest.mark.slow
def test_what_a_cancelled_consumer_held_comes_back_after_its_node_died(tmp_path):
    with cluster(tmp_path, RABBITMQ) as nodes, Lab(nodes[0].url, tmp_path) as lab:
        lab.settings["queue_type"] = "quorum"
        lab.server()  # Its node leads the queues, and a new leader would hide the fault.
        worker = lab.worker(url=nodes[1].url)
        job = lab.client.submit("gated", args=["a"])
        until(lab.started)
        lab.client.request("queues.pause", {"name": "default"})
        worker.says("paused queues: default")
        lab.client.submit("noop")
        until(lambda: lab.depth(lab.names.queue("default")))  # So nobody consumes.
        nodes[1].kill()
        worker.stop(signal.SIGKILL)
        nodes[1].start()
        lab.client.request("queues.resume", {"name": "default"})
        lab.open_gate("open")
        lab.worker()
        assert job.result(30) == "a"


def test_the_checker_catches_a_worker_that_acknowledges_early(lab):
    def kill_busy_workers(world, random):
        while True:
            for worker in world.workers:
                worker.stop(signal.SIGKILL)
            world.until_recovered()
            cut_short = checker.read_ledger(lab.folder / "executions")
            if any(
                e.end == math.inf and e.job.startswith("job-") and e.start < time.time() - 1
                for e in cut_short
            ):
                return

    lab.variables["ACKNOWLEDGE_EARLY"] = "1"
    verdict = scenario.run(
        on_the_shared_broker(lab), [kill_busy_workers], jobs=200, stall_timeout=5
    )
    assert verdict.breaches["lost"]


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
