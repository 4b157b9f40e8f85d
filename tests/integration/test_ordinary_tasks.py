"""In a real worker, a task can do what it could do in plain Python."""

import json
import signal

import pytest

from tests.support.lab import until

EXECUTORS = pytest.mark.parametrize(
    ("suffix", "timeout"),
    [("", None), (".async", None), ("", 120)],
    ids=["thread", "loop", "child"],
)


@pytest.fixture
def worker(lab):
    """A worker that is spawned, as in production, since forks inherit what a process has."""
    lab.server()
    return lab.worker("--max-memory", "10GB", app="ordinary:app")


@EXECUTORS
def test_pools_and_forks_work_and_leave_the_worker_alone(lab, worker, suffix, timeout):
    for method in ("fork", "spawn", "forkserver"):
        job = lab.client.submit(f"pools{suffix}", args=[method], timeout=timeout)
        assert job.result(120) == [[4, 9], -signal.SIGTERM]
    assert lab.client.submit(f"forks{suffix}", timeout=timeout).result(30) == 7
    assert lab.client.submit("square", args=[3], timeout=timeout).result(30) == 9
    assert (worker.output.count("is ready"), "worker stopped" in worker.output) == (1, False)


def test_a_child_keeps_its_jobs_apart_and_outlives_an_exit_in_a_subtask(lab):
    lab.fleet("--concurrency", 1, app="ordinary:app")
    statuses = [
        lab.ended(lab.client.submit(task, timeout=120))
        for task in ("reports.late", "exits.after", "exits.below", "reports.late")
    ]
    assert (statuses[2]["reason"], statuses[2]["error"]["type"]) == ("exception", "SystemExit")
    assert (statuses[3]["result"], statuses[3]["progress"]) == (2, None)


def test_a_soft_timeout_lets_a_def_clean_up(lab):
    lab.fleet(app="ordinary:app")
    assert lab.client.submit("tidy", args=[True]).result(30) == "cleaned up"
    status = lab.ended(lab.client.submit("tidy", args=[False]))
    assert (status["reason"], status["error"]["type"]) == ("timeout", "SoftTimeout")
    assert "time.sleep(600)" in status["error"]["traceback"]


@pytest.mark.parametrize("timeout", [None, 120])
def test_a_wrapped_coroutine_runs_on_the_hooks_loop_and_can_be_cancelled(lab, timeout):
    lab.fleet(app="ordinary:app")
    assert lab.client.submit("wrapped", args=[0], timeout=timeout).result(30) is True
    job = lab.client.submit("wrapped", args=[600], timeout=timeout)
    until(lambda: job.status().progress)
    job.cancel()
    assert lab.ended(job)["state"] == "cancelled"


def test_parents_that_fill_all_slots_are_named_and_a_cancel_frees_them(lab, cli):
    lab.cli("setup", "--queue", "later")
    worker = lab.fleet("--concurrency", 2, app="ordinary:app")
    parents = [lab.client.submit("parent", timeout=timeout) for timeout in (None, 120)]
    worker.says("all its jobs wait for the results of other jobs (parent)")
    until(lambda: lab.client.request("workers.list")["workers"][0]["is_blocked"])
    findings = json.loads(cli("doctor", "--json").stdout)
    assert any("has no free slot" in finding["detail"] for finding in findings)
    for parent in parents:
        parent.cancel()
        assert lab.ended(parent)["state"] == "cancelled"
    assert lab.client.submit("square", args=[3]).result(30) == 9


@pytest.mark.parametrize("timeout", [None, 120])
def test_with_the_apps_own_logging_failures_are_logged_with_their_ids(lab, timeout):
    lab.variables["OWN_LOGGING"] = "1"
    worker = lab.fleet(app="ordinary:app")
    lab.ended(lab.client.submit("fails", id="j1", timeout=timeout))
    worker.says("broker_sched.jobs job=j1 [fails j1 #1] KeyError").says("ordinary job=j1 about to")
    assert "broker_sched.worker job=- worker" in worker.output
    assert ("in fails" in worker.output, "pika" in worker.output) == (True, False)
    assert "KeyError: 'amqp://user:***@host'" in worker.output
    assert "hunter2" not in worker.output
