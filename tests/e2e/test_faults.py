"""Short runs of the fault suite. `make faults` is the long one."""

import math
import signal
import time
from types import SimpleNamespace

import pytest

from tests.faults import checker, injectors, scenario
from tests.faults.deployment import Deployment
from tests.faults.store import Store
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
        injectors.kill_relay,
        injectors.kill_broker,
    ]
    with private_broker() as node, Lab(node.url, tmp_path) as lab:
        assert not scenario.run(Deployment(lab, [node]), chosen, jobs=1000, rate=50).breaches


def test_work_goes_on_after_a_full_queue_a_clock_jump_a_restore_and_a_purge(
    private_broker, tmp_path
):
    chosen = [
        injectors.fill_queue,
        injectors.jump_clock,
        injectors.restore_store,
        injectors.purge_queue,
    ]
    with private_broker() as node, Lab(node.url, tmp_path) as lab:
        verdict = scenario.run(Deployment(lab, [node]), chosen, jobs=500, rate=50, retries=False)
    assert not verdict.breaches
    assert verdict.figures["jobs that a purge took"]
    assert verdict.figures["outcomes that a restore took"]


def test_nothing_is_lost_on_a_cluster(postgres, tmp_path):
    chosen = [injectors.kill_broker, injectors.restart_postgres, injectors.cut_connections]
    with cluster(tmp_path, RABBITMQ) as nodes, Lab(nodes[0].url, tmp_path) as lab:
        assert not scenario.run(
            Deployment(lab, nodes, postgres), chosen, jobs=500, rate=30
        ).breaches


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
    # No retries, since the trial would wait ten minutes for a lost one.
    verdict = scenario.run(
        on_the_shared_broker(lab), [kill_busy_workers], jobs=200, retries=False, stall_timeout=5
    )
    assert verdict.breaches["lost"]


def test_the_checker_sees_a_held_permit_and_an_open_run(lab):
    lab.fleet()
    store = Store(lab.settings["database_url"])
    assert not store.leftovers()
    job = lab.client.submit("exclusive", args=["a"])  # It waits at a gate.
    lab.client.submit_run(
        {"name": "open", "steps": {"only": {"task": "gated", "args": ["b"]}}}, id="run"
    )
    until(lambda: {"permit still held", "run still open"} <= store.leftovers().keys())
    assert store.leftovers()["permit still held"] == [job.id]
    assert store.leftovers()["run still open"] == ["run"]
    lab.open_gate("open")
    until(lambda: not store.leftovers())
