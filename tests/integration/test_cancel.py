import json

import pytest

from broker_sched import JobCancelled
from tests.support.lab import is_gone, until


def test_a_cancel_outlives_a_restart_of_everything(on_both):
    lab = on_both
    server = lab.server()
    inbox = lab.inbox()
    lab.publish({"task": "sleep", "args": ["queued"], "id": "queued"}, reply_to=inbox)
    scheduled = lab.client.submit("sleep", args=["scheduled"], delay=600)
    outcomes = [
        job.cancel() for job in (lab.client.job("queued"), scheduled, lab.client.job("late"))
    ]
    assert outcomes == ["pending", "cancelled", "pending"]
    assert lab.client.job("queued").status().state == "cancelled"
    server.stop()
    late = lab.client.submit("sleep", args=["late"], id="late")
    lab.client.submit("sleep", args=["last"], priority=1)
    lab.worker()
    assert json.loads(lab.receive(inbox)[1])["state"] == "cancelled"
    lab.server()
    with pytest.raises(JobCancelled):
        late.result(30)
    assert until(lab.started) == ["last"]


def test_prefetched_and_retrying_jobs_never_run(lab):
    app, ran = lab.app(), []
    lab.fleet("--concurrency", 1, "--queue", "default,other")
    retrying = lab.client.submit("brand.new", id="retrying")
    until(lambda: retrying.status().state == "retrying")
    lab.client.submit("gated", args=["busy"])
    until(lab.started)
    # A worker holds the first job of each of its queues.
    prefetched = lab.client.submit("sleep", args=["prefetched"], queue="other")
    assert (prefetched.cancel(), retrying.cancel()) == ("pending", "pending")
    until(lambda: prefetched.status().worker)
    app.task(name="brand.new")(lambda: ran.append(1))
    lab.open_gate("open")
    with app.running():
        until(lambda: retrying.cancel() == "already_finished")
    assert [job.status().state for job in (prefetched, retrying)] == ["cancelled"] * 2
    assert (lab.started(), ran) == (["busy"], [])


def test_running_jobs_are_stopped_and_the_final_state_tells_the_truth(lab):
    lab.fleet()
    jobs = {
        "coroutine": lab.client.submit("gated.async", args=["coroutine"]),
        "child": lab.client.submit("gated", args=["child"], timeout=600),
        "thread": lab.client.submit("polite", args=["thread"]),
        "deaf": lab.client.submit("gated", args=["deaf"]),
    }
    until(
        lambda: len(lab.started()) == 4 and {j.status().state for j in jobs.values()} == {"running"}
    )
    assert {job.cancel() for job in reversed(jobs.values())} == {"already_started"}
    deaf = jobs.pop("deaf")
    for job in jobs.values():
        assert [attempt["state"] for attempt in lab.ended(job)["attempts"]] == ["cancelled"]
    until(lambda: is_gone(next(e["pid"] for e in lab.ledger() if e["label"] == "child")))
    lab.open_gate("open")
    assert (deaf.result(30), len(lab.ledger("cancelled")), len(lab.started())) == ("deaf", 1, 4)


def test_a_pause_holds_for_old_and_new_workers(on_both):
    lab = on_both
    worker = lab.fleet("--queue", "default,other")
    assert lab.client.request("queues.pause", {"name": "default"})["paused"]
    worker.says("paused queues: default")
    job = lab.client.submit("sleep", args=["held"])
    lab.worker().says("paused queues: default")
    lab.client.submit("sleep", args=["other"], queue="other").result(30)
    queue = lab.client.request("queues.list")["queues"][0]
    assert (queue["paused"], queue["counts"], lab.started()) == (True, {"queued": 1}, ["other"])
    lab.client.request("queues.resume", {"name": "default"})
    assert job.result(30) == "held"
