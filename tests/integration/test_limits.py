import os
import signal
from datetime import UTC, datetime, timedelta

import pytest

from broker_sched import JobExpired, JobNotFound, Limit, RequestFailed
from tests.support.lab import until


def waiting(lab):
    return len(lab.client.request("jobs.list", {"state": "waiting", "limit": 1000})["jobs"])


def test_a_rate_holds_across_workers_and_after_they_were_down(on_both):
    lab = on_both
    worker = lab.fleet("--processes", 4)
    jobs = lab.client.submit_many({"task": "rated", "args": [n, n % 10 == 0]} for n in range(60))
    until(lambda: len(lab.started()) >= 10)
    assert lab.client.submit("add", args=[1, 2]).result(30) == 3
    assert waiting(lab)
    worker.stop()
    lab.ended(
        lab.client.submit("noop", delay=600, expires_at=datetime.now(UTC) + timedelta(seconds=3))
    )
    lab.worker("--processes", 4)
    for job in jobs:
        job.result(60)
    starts = sorted(entry["at"] for entry in lab.ledger())
    assert len(starts) == 66
    assert min(later - earlier for earlier, later in zip(starts, starts[10:], strict=False)) > 0.95


def test_a_rate_holds_while_a_child_process_is_slow_to_start(lab):
    lab.fleet()
    (lab.folder / "slow-start").touch()
    for job in lab.client.submit_many({"task": "rated.in.child", "args": [n]} for n in range(2)):
        job.result(60)
    first, second = lab.ledger()
    assert (first["label"], second["label"]) == (0, 1)
    assert second["at"] - first["at"] > 0.95


def test_one_job_at_a_time_per_customer_by_priority(on_both):
    lab = on_both
    lab.fleet()
    lab.client.submit("exclusive", args=["first"])
    until(lab.started)
    low = lab.client.submit("exclusive", args=["low", "a"], priority=1)
    gone = lab.client.submit("exclusive", args=["gone"], priority=10)
    lab.publish({"task": "exclusive", "args": ["high"], "kwargs": {"customer": "a"}}, priority=9)
    lab.client.submit("exclusive", args=["other", "b"])
    until(lambda: waiting(lab) == 3 and len(lab.started()) == 2)
    assert gone.cancel() == "cancelled"
    soon = datetime.now(UTC) + timedelta(seconds=0.3)
    with pytest.raises(JobExpired):
        lab.client.submit("exclusive", args=["late"], expires_at=soon).result(30)
    lab.open_gate("open")
    low.result(30)
    assert lab.started() == ["first", "other", "high", "low"]


def test_jobs_with_two_limits_keep_both(on_both):
    lab = on_both
    lab.fleet("--processes", 2)
    jobs = lab.client.submit_many({"task": "both", "args": [n % 3, n % 3]} for n in range(45))
    for job in jobs:
        job.result(60)
    running = []
    for entry in sorted(lab.ledger() + lab.ledger("end"), key=lambda entry: entry["at"]):
        (running.append if entry["kind"] == "start" else running.remove)(entry["label"])
        assert len(running) == len(set(running)) <= 2


def test_a_killed_worker_leaks_no_permit(lab):
    lab.fleet()
    jobs = [lab.client.submit("exclusive", args=[label]) for label in "ab"]
    until(lambda: lab.started() and waiting(lab) == 1)
    os.kill(lab.ledger()[0]["pid"], signal.SIGKILL)
    until(lambda: len(lab.started()) == 2)
    lab.open_gate("open")
    assert ([job.result(30) for job in jobs], lab.started()) == (["a", "b"], ["a", "a", "b"])


def test_an_apps_limited_job_goes_straight_to_the_tracker(lab):
    app = lab.app()
    task = app.task(name="one", limits=[Limit("one", concurrency=1)])(lambda: 1)
    lab.server()
    jobs = task.submit_many([()] * 3)
    assert [job.status().state for job in jobs] == ["queued", "waiting", "waiting"]
    with app.running():
        assert [job.result(30) for job in jobs] == [1, 1, 1]


def test_an_operator_lists_raises_and_resets_a_limit(on_both):
    lab = on_both
    lab.fleet()
    jobs = [lab.client.submit("exclusive", args=[n]) for n in range(4)]

    def listed():
        (limit,) = (x for x in lab.client.request("limits.list")["limits"] if x["waiting"])
        return limit

    until(lambda: waiting(lab) == 3 and lab.started() and listed()["waiting"] == 3)
    limit = listed()
    name = limit["name"]
    assert (limit["concurrency"], limit["per"], limit["holding"]) == (1, "customer", 1)
    (holder,) = (job for job in jobs if [job.id] == limit["holders"])
    assert {job.status().waiting_for for job in jobs if job is not holder} == {f"limit {name}"}

    changed = lab.client.request("limits.set", {"name": name, "concurrency": 3})
    assert (changed["concurrency"], changed["declared"]["concurrency"]) == (3, 1)
    until(lambda: len(lab.started()) == 3)
    assert (listed()["is_changed"], listed()["waiting"]) == (True, 1)

    with pytest.raises(JobNotFound, match=f"did you mean '{name}'"):
        lab.client.request("limits.set", {"name": name + "s", "concurrency": 3})
    for values, message in [({}, "needs a rate"), ({"rate": "1/s"}, "has no rate in the code")]:
        with pytest.raises(RequestFailed, match=message):
            lab.client.request("limits.set", {"name": name} | values)
    reset = lab.client.request("limits.reset", {"name": name})
    assert (reset["concurrency"], reset["is_changed"]) == (1, False)
    lab.open_gate("open")
    for job in jobs:
        job.result(30)
