"""Durable functions on a real server and worker."""

import json
import signal
import time
from urllib.parse import quote

import httpx
import pytest

from broker_sched import JobCancelled, JobFailed, JobNotFound, RequestFailed
from broker_sched.model.times import iso_time
from tests.support.lab import until
from tests.support.proxy import Proxy

APP = "lasting:app"


def waits_for(job, what):
    until(lambda: job.status().waiting_for == what)


def timeline(lab, job):
    return lab.client.request("jobs.steps", {"id": job.id})["steps"]


def test_it_waits_with_no_slot_and_runs_each_step_once(on_both):
    lab = on_both
    lab.fleet("--concurrency", 1, app=APP)
    tasks = ["order", "order.in.child", "order.limited", "order.limited"]
    jobs = [lab.client.submit(task, args=[n]) for n, task in enumerate(tasks)]
    for job in jobs:
        waits_for(job, "signal approval")
    for job in jobs:
        job.signal("approval", {"by": job.id})
    assert [job.result(30) for job in jobs] == [[2030, {"by": job.id}, 3, 1] for job in jobs]
    assert sorted(lab.started()) == [f"{n} charge" for n in range(4)]

    steps = timeline(lab, jobs[0])
    assert [(step["kind"], step["name"], step["state"]) for step in steps] == [
        (kind, name, "succeeded")
        for kind, name in [
            ("step", "day"),
            ("step", "charge"),
            ("signal", "approval"),
            ("sleep", "cool-off"),
            ("job", "sum"),
        ]
    ]
    assert lab.client.job(steps[-1]["child_id"]).status().parent_id == jobs[0].id
    assert lab.client.submit("order", args=["late", 0.05]).result(30) == "late refund"
    assert lab.client.submit("tree", args=[3]).result(60) == 15
    assert lab.client.submit("with.workflow").result(30) == {"first": 6, "second": 16}
    assert lab.client.submit("bulky", args=[12]).result(60) == 2_400_000


def test_expiry_and_rate_limits_are_for_the_first_start_only(lab):
    lab.fleet(app=APP)
    job = lab.client.submit("order.rated", args=["a"], expires_at="2999-01-01T00:00Z")
    job.signal("approval")
    assert job.result(30)[2:] == [3, 1]
    assert job.status().expires_at is None
    waits_for(lab.client.submit("order.rated", args=["b"]), "limit hourly")
    soon = time.time() + 3
    assert (
        lab.client.submit("expiring", args=[soon + 0.5], expires_at=iso_time(soon)).result(30)
        is None
    )
    late = lab.client.submit("expiring", args=[0], expires_at=iso_time(soon))
    assert (lab.ended(late)["state"], lab.started().count("first")) == ("expired", 1)


def test_a_signal_comes_from_any_client_and_is_refused_where_it_would_be_lost(lab):
    lab.fleet(app=APP)
    counter = lab.client.submit("counter", key="k")
    for _ in range(2):
        counter.signal("add", 1, signal_id="once")
    assert lab.cli("jobs", "signal", "--task", "counter", "--key", "k", "add", "20").returncode == 0
    request = {"op": "jobs.signal", "params": {"id": counter.id, "name": "add", "payload": 300}}
    replies = lab.inbox()
    lab.publish(request, "", lab.names.control, reply_to=replies)
    assert json.loads(lab.receive(replies)[1])["result"] == {"id": counter.id, "is_repeat": False}
    counter.signal("unheard")
    counter.signal("add", None)
    assert counter.result(30) == 321
    shown = lab.cli("jobs", "show", counter.id).stdout
    assert "start over" in shown
    assert "not taken: 1 unheard" in shown

    counter.signal("add", 1, signal_id="once")
    with pytest.raises(RequestFailed, match="is succeeded, and takes no signal"):
        counter.signal("add", 1)
    with pytest.raises(JobNotFound, match="there is no job 'nobody'"):
        lab.client.job("nobody").signal("add")
    with pytest.raises(RequestFailed, match="'noop' is no durable function"):
        lab.client.submit("noop", delay=600).signal("add")


def test_a_wait_lets_the_steps_beside_it_finish(lab):
    lab.fleet(app=APP)
    lab.publish({"task": "side.by.side"})  # With no id.
    until(lambda: lab.started() == ["slow", "next"])
    (listed,) = lab.client.request("jobs.list")["jobs"]
    job = lab.client.job(listed["id"])
    job.signal("go", 1)
    assert job.result(30) == [1, ["slow", "next"], None]
    assert lab.started() == ["slow", "next"]


def test_a_cancel_reaches_a_waiting_function_and_its_children_and_they_clean_up(on_both):
    lab = on_both
    lab.fleet(app=APP)
    flow = {"name": "w", "id": "r", "steps": {"a": {"task": "order", "args": ["step"]}}}
    children = [{"task": "order", "id": "c", "args": ["child"]}, flow]
    children.append({"task": "noop", "id": "timed", "delay": 600})
    parent = lab.client.submit("parent", args=[children])
    until(lambda: len(lab.started()) == 2)
    assert lab.client.get_run("r").status().parent_id == parent.id
    assert parent.cancel() == "already_started"
    for job_id in (parent.id, "c", "r/a", "timed"):
        assert lab.ended(job_id)["state"] == "cancelled"
    until(lambda: lab.client.get_run("r").status().state == "cancelled")
    assert sorted(lab.started()) == ["child charge", "child refund", "step charge", "step refund"]
    with pytest.raises(RequestFailed, match="has run further steps after its cancel"):
        lab.client.request("jobs.retry", {"id": "c"})


def test_a_cancel_ends_every_wait_and_a_replay_goes_on_with_the_same_children(lab):
    lab.fleet(app=APP)
    children = [{"task": "gated", "id": name, "args": [name], "timeout": 60} for name in "ab"]
    beside = lab.client.submit("two.calls", args=children)
    parent = lab.client.submit("parent", args=[[children[0] | {"id": "c", "args": ["c"]}]])
    polling = lab.client.submit("polling")
    until(lambda: len(lab.started()) == 4)
    for job in (beside, parent, polling):
        job.cancel()
    for job_id in (beside.id, parent.id, polling.id, *"abc"):
        assert lab.ended(job_id)["state"] == "cancelled"
    assert [lab.client.job(name).status().generation for name in "ab"] == [1, 1]
    lab.open_gate("open")
    lab.client.request("jobs.retry", {"id": parent.id})
    assert (parent.result(30), lab.client.job("c").status().generation) == (["c"], 2)


def test_a_cancel_is_raised_at_the_next_step_of_a_running_function(lab):
    lab.fleet(app=APP)
    jobs = [lab.client.submit(task) for task in ("stepping", "stepping.in.child")]
    until(lambda: lab.started().count("held") == 2)
    # Notices keep their order, so once this job has stopped, the functions have heard too.
    witnesses = [lab.client.submit("gated", args=["w", "never"], timeout=60)]
    until(lambda: "w" in lab.started())
    for job in (*jobs, *witnesses):
        job.cancel()
    lab.ended(witnesses[0])
    lab.client.submit("sleep", args=["the child's turn", 0.3]).result(30)
    lab.open_gate("open")
    for job in jobs:
        with pytest.raises(JobCancelled):
            job.result(30)
    assert (lab.started().count("undo"), lab.started().count("last")) == (2, 0)


def test_a_replay_goes_on_from_the_failed_step_unless_that_was_compensated(on_both):
    lab = on_both
    lab.fleet(app=APP)
    parent = lab.client.submit("parent", args=[[{"task": "noop"}, {"task": "fragile"}]])
    with pytest.raises(JobFailed, match="step 'second': ValueError: not yet"):
        parent.result(30)
    assert lab.started() == ["first", "second", "second"]
    compensated = lab.client.submit("fragile", args=[True])
    assert lab.ended(compensated)["attempt"] == 1
    assert "after the failure of step 'second'" in lab.cli("jobs", "retry", compensated.id).stderr
    above = lab.client.submit("parent", args=[[{"task": "fragile", "args": [True]}]])
    for _ in range(2):
        lab.ended(above)
        lab.client.request("jobs.retry", {"id": above.id})
    assert "NotReplayed" in lab.ended(above)["error"]["message"]
    assert lab.started().count("undo") == 2
    beside = lab.client.submit("two.calls", args=[{"task": "fragile"}, {"task": "noop"}])
    timed_out = lab.client.submit("interrupted")
    assert (lab.ended(beside)["state"], lab.ended(timed_out)["reason"]) == ("failed", "timeout")

    before = len(lab.started())
    lab.open_gate("mended")
    for job, result in ((parent, [None, "second"]), (beside, ["second", None]), (timed_out, None)):
        lab.client.request("jobs.retry", {"id": job.id})
        assert job.result(30) == result
    assert lab.started()[before:] == ["second"] * 2


def test_an_error_outside_the_steps_retries_the_function_and_repeats_no_step(lab):
    lab.fleet(app=APP)
    assert lab.client.submit("flaky.outside").result(30) == 3
    assert lab.started() == ["first"]
    twins = [{"task": "noop", "id": "twin"}] * 2 + [{"task": "only.odd", "args": [2]}]
    assert lab.client.submit("parent", args=[twins, True]).result(30) == [
        None,
        "NotStarted",
        "Skip",
    ]


def test_a_job_that_is_published_twice_runs_once(lab):
    lab.fleet(app=APP)
    for _ in range(3):
        lab.publish({"task": "stepping", "id": "j"})
    until(lambda: "held" in lab.started())
    until(lambda: lab.client.submit("noop").result(30) is None)
    lab.open_gate("open")
    assert lab.client.job("j").result(30) == "last"
    assert lab.started() == ["first", "held", "last"]


def test_only_the_step_under_way_runs_again_after_a_crash_or_a_cut(lab):
    lab.server()
    killed = lab.worker(app=APP)
    job = lab.client.submit("stepping")
    until(lambda: lab.started().count("held") == 1)
    killed.stop(signal.SIGKILL)
    with Proxy(lab.url) as proxy:
        cut = lab.worker(app=APP, url=proxy.url)
        until(lambda: lab.started().count("held") == 2)
        proxy.cut()
        until(lambda: lab.started().count("held") == 3)
        lab.open_gate("open")
        assert job.result(30) == "last"
        assert cut.stop() == 0
    assert lab.started() == ["first", "held", "held", "held", "last"]


def test_with_no_server_it_keeps_no_slot_and_spends_no_retry(lab):
    worker = lab.worker("--concurrency", 1, app=APP, request_timeout=0.5)
    jobs = [lab.client.submit("order", args=[n, 0], max_retries=0) for n in range(20)]
    lab.client.submit("sleep", args=["plain"])
    until(lambda: lab.started() == ["plain"])
    assert "no server answered" in worker.output
    lab.server()
    assert [job.result(60) for job in jobs] == [f"{n} refund" for n in range(20)]


def test_a_step_skips_itself_and_passes_a_field_on(on_both):
    lab = on_both
    lab.fleet(app=APP)
    steps = {
        "even": {"task": "only.odd", "args": [2]},
        "after": {"task": "noop", "after": "even"},
        "anyway": {"task": "swallow", "args": [{"$field": ["even", "x"]}], "when": "always"},
        "odd": {"task": "only.odd", "args": [3]},
        "sum": {"task": "add", "args": [{"$field": ["odd", "numbers", -1]}, 1]},
        "each": {"task": "only.odd", "for_each": {"$field": ["odd", "numbers"]}},
    }
    run = lab.client.submit_run({"name": "w", "steps": steps})
    odd = {"numbers": [3, 4]}
    assert run.result(30) == {"anyway": 1, "odd": odd, "sum": 5, "each": [odd, None]}
    skipped = {s.name: s.error.message for s in run.status().steps if s.state == "skipped"}
    assert skipped == {"even": "it is even", "after": "a step before it was not needed"}

    steps = {"odd": steps["odd"], "b": {"task": "noop", "args": [{"$field": ["odd", "number"]}]}}
    run = lab.client.submit_run({"name": "w", "steps": steps, "resumable": False})
    assert "has no field 'number'; did you mean" in lab.ended(f"{run.id}/b")["error"]["message"]
    until(lambda: run.status().state == "failed")
    for op, its_id in (("runs.resume", run.id), ("jobs.retry", f"{run.id}/b")):
        with pytest.raises(RequestFailed, match="forbids resuming"):
            lab.client.request(op, {"id": its_id})


def test_a_schedule_starts_it_and_http_signals_it(lab):
    server = lab.server(http_port=0)
    lab.worker(app=APP)
    schedule = {"name": "s", "every": 3600, "job": {"task": "order", "args": ["tick"]}}
    lab.client.request("schedules.put", schedule)
    (job_id,) = lab.client.request("schedules.trigger", {"name": "s"})["ids"]
    url = f"{server.http_url}/api/v1/jobs/{quote(job_id, safe='')}"
    assert httpx.post(f"{url}/signal", json={"name": "approval", "payload": 7}).status_code == 200
    assert lab.client.job(job_id).result(30) == [2030, 7, 3, 1]
    page = httpx.get(url.replace("/jobs/", "/timelines/") + "?limit=2&cursor=2").json()
    assert ([step["name"] for step in page["steps"]], page["cursor"]) == (
        ["approval", "cool-off"],
        "4",
    )
    assert httpx.post(f"{url}/signal", json={"name": "late"}).status_code == 409
