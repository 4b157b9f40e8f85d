import json
import os
import signal

import pytest

from tests.support.lab import is_gone, until


@pytest.mark.parametrize("poison", ["segfault", "kills.worker"])
def test_only_the_job_that_crashes_its_worker_is_dead_lettered(lab, poison):
    lab.server()
    good = [{"task": "sleep", "args": [n, 0.2], "max_retries": 0} for n in range(20)]
    jobs = lab.client.submit_many([*good[:3], {"task": poison}, *good[3:]])
    worker = lab.worker()
    status = lab.ended(jobs.pop(3))
    assert (status["state"], status["reason"]) == ("failed", "crashed")
    assert [job.result(60) for job in jobs] == list(range(20))
    assert "starting another" in worker.output


def test_a_suspect_that_never_started_is_not_convicted(lab):
    lab.server()
    lab.publish({"task": "add", "args": [1, 2], "id": "a"}, headers={"sched-suspect": 5})
    method, _, _ = lab.channel.basic_get(lab.names.queue("default"))
    lab.channel.basic_nack(method.delivery_tag)
    lab.worker()
    assert lab.client.job("a").result(30) == 3


def test_a_killed_workers_job_runs_again_and_spends_no_retry(lab):
    lab.fleet()
    job = lab.client.submit("gated", args=["a"], max_retries=0)
    os.kill(until(lab.ledger)[0]["pid"], signal.SIGKILL)
    until(lambda: lab.started() == ["a", "a"])
    lab.open_gate("open")
    assert (job.result(30), job.status().attempt) == ("a", 1)


def test_processes_share_the_work_and_die_with_their_supervisor(lab):
    worker = lab.worker("--processes", 2, "--concurrency", 1).says("is ready", times=2)
    lab.client.submit_many({"task": "in.child", "args": ["never"]} for _ in range(2))
    until(lambda: len(lab.started()) == 2)
    family = worker.descendants()
    assert len(family) == 4
    worker.stop(signal.SIGKILL)
    until(lambda: all(map(is_gone, family)))
    until(lambda: lab.depth(lab.names.queue("default")) == 2)


def test_cancelling_a_quorum_consumer_makes_no_job_a_suspect(lab):
    lab.settings["queue_type"] = "quorum"
    lab.client.submit_many({"task": "sleep", "args": [n, 0.02]} for n in range(8000))
    lab.channel.queue_bind(handed_back := lab.inbox(), lab.names.route, "default")
    worker = lab.fleet("--concurrency", "32")
    for _ in range(6):
        goal = len(lab.started()) + 100
        lab.client.request("queues.resume", {"name": "default"})
        until(lambda goal=goal: len(lab.started()) > goal)
        pauses = worker.output.count("paused queues: default")
        lab.client.request("queues.pause", {"name": "default"})
        worker.says("paused queues: default", pauses + 1)
    assert worker.stop() == 0
    headers = [lab.receive(handed_back)[0].headers or {} for _ in range(lab.depth(handed_back))]
    assert any(headers)
    assert not [each for each in headers if "sched-suspect" in each]


def test_a_silent_worker_is_lost_and_so_are_its_jobs(lab, cli):
    supervisor = lab.fleet()
    job = lab.client.submit("gated", args=["a"])

    def worker():
        return next(iter(json.loads(cli("workers", "list", "--json").stdout)), {})

    until(lambda: worker().get("running") == [job.id])
    assert f"running {job.id}" in cli("workers", "list").stdout
    assert job.status().state == "running"
    with supervisor.frozen():
        until(lambda: job.status().state == "queued", 60)
        assert (worker()["state"], worker()["running"]) == ("lost", [])
        assert "no heartbeat from" in cli("doctor").stdout
    until(lambda: job.status().state == "running")
    lab.open_gate("open")
    assert (job.result(30), lab.started()) == ("a", ["a"])
    supervisor.stop(signal.SIGTERM)
    until(lambda: cli("workers", "list").stdout == "No workers.\n")
