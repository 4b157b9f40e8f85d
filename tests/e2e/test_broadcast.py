"""Broadcasts while workers die, stop and lose their connections."""

import signal

import pytest

from broker_sched import RunFailed
from tests.support.lab import until
from tests.support.proxy import Proxy


def test_a_dead_workers_shard_fails_and_one_that_was_cut_off_gets_its_shard_again(lab):
    lab.server()
    with Proxy(lab.url) as proxy:
        killed = lab.worker("-q", "other", app="flowing:app")
        stopped = lab.worker("-q", "other", "--grace", 0.1, app="flowing:app")
        lab.worker("--concurrency", 1, app="flowing:app", url=proxy.url)
        lab.client.submit("gated", args=["busy", "free"])
        until(lambda: lab.started() and len(lab.client.request("workers.list")["workers"]) == 3)
        job = {"task": "where", "args": ["a", 0, "open"]}
        run = lab.client.get_run(lab.client.request("jobs.broadcast", job)["id"])
        until(lambda: lab.started().count("held") == 2)
        killed.stop(signal.SIGKILL)
        assert stopped.stop() == 0
        proxy.cut()
        for gate in ("free", "open"):
            lab.open_gate(gate)
        with pytest.raises(RunFailed, match="its worker stopped or went silent") as failure:
            run.result(120)
    ends = sorted((step.state, step.reason) for step in run.status().steps)
    assert ends == [("failed", "lost"), ("failed", "lost"), ("succeeded", None)], failure
