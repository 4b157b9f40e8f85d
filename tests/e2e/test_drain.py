import signal

import pytest

from tests.support.lab import is_gone, until


def test_sigterm_finishes_what_runs_and_starts_nothing_new(lab):
    worker = lab.fleet("--concurrency", 1)
    running, waiting = (lab.client.submit("gated", args=[label]) for label in "ab")
    until(lab.started)
    worker.popen.send_signal(signal.SIGTERM)
    worker.says("draining")
    lab.open_gate("open")
    assert worker.popen.wait(30) == 0
    assert (running.result(30), waiting.status().state, lab.started()) == ("a", "queued", ["a"])
    assert lab.depth(lab.names.queue("default")) == 1


@pytest.mark.parametrize(
    ("task", "timeout"), [("gated", None), ("gated.async", None), ("gated", 99)]
)
def test_after_the_grace_period_a_job_is_handed_back(lab, task, timeout):
    worker = lab.fleet("--grace", 0.3)
    job = lab.client.submit(task, args=["a"], max_retries=0, timeout=timeout)
    until(lambda: lab.started() and job.status().state == "running")
    assert worker.stop() == 0
    until(lambda: job.status().state == "queued" and is_gone(lab.ledger()[0]["pid"]))
    method, properties, _ = lab.channel.basic_get(lab.names.queue("default"))
    assert not method.redelivered
    assert "sched-attempt" not in properties.headers
    lab.channel.basic_reject(method.delivery_tag)
    lab.open_gate("open")
    lab.worker()
    assert (job.result(30), job.status().attempt) == ("a", 1)


def test_a_second_signal_ends_the_grace_period(lab):
    worker = lab.worker("--grace", 3600)
    lab.client.submit("gated", args=["a"])
    until(lab.started)
    worker.popen.send_signal(signal.SIGINT)
    assert worker.says("draining").stop(signal.SIGINT) == 0
    assert lab.depth(lab.names.queue("default")) == 1


def test_draining_under_load_runs_each_job_once(lab):
    lab.client.submit_many({"task": "sleep", "args": [n, 0.001]} for n in range(4000))
    worker = lab.worker()
    until(lambda: len(lab.started()) > 200)
    assert worker.stop() == 0
    worker = lab.worker()
    until(lambda: len(set(lab.started())) == 4000)
    assert worker.stop() == 0
    assert (len(lab.started()), lab.depth(lab.names.queue("default"))) == (4000, 0)
