"""Times and keys."""

import asyncio
import json
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

from broker_sched import JobCancelled, JobExpired, RequestFailed
from tests.support.clients import either_client
from tests.support.lab import until


def test_a_delay_is_never_early_from_any_client(on_both):
    lab = on_both
    lab.fleet()
    began = time.time()
    run_at = datetime.fromtimestamp(began + 0.7, UTC)
    lab.client.submit("sleep", args=[0.2], delay=timedelta(milliseconds=200))
    lab.client.submit("sleep", args=[0.7], run_at=run_at)
    lab.client.submit("sleep", args=[-5], run_at="2020-01-01 00:00z")
    lab.publish({"task": "sleep", "args": [0.4], "delay": 0.4, "id": "bare"})
    lab.publish({"task": "sleep", "args": [0.5], "delay": 0.5})
    until(lambda: len(lab.client.request("jobs.list", {"state": "succeeded"})["jobs"]) == 5)
    assert sorted(lab.started()) == [-5, 0.2, 0.4, 0.5, 0.7]
    assert all(entry["at"] >= began + entry["label"] for entry in lab.ledger())


def test_a_timed_job_waits_for_a_server_and_can_be_listed_and_moved(on_both):
    lab = on_both
    job = lab.client.submit("sleep", args=["a"], delay=10 * 365 * 86_400)
    lab.server().stop()
    lab.fleet()
    (listed,) = until(lambda: lab.client.request("jobs.list", {"state": "scheduled"})["jobs"])
    assert (listed["id"], lab.depth(lab.names.queue("default"))) == (job.id, 0)
    job.move(run_at=datetime(2900, 1, 1, tzinfo=UTC))
    assert job.status().run_at.year == 2900
    job.move(delay=0.05)
    assert job.result(30) == "a"
    with pytest.raises(RequestFailed, match="is succeeded"):
        job.move(delay=1)


def test_a_job_that_expires_never_starts(on_both):
    lab = on_both
    lab.fleet("--concurrency", 1)
    lab.client.submit("gated", args=["busy"])
    until(lab.started)
    end = datetime.now(UTC) + timedelta(seconds=0.3)
    queued = lab.client.submit("sleep", args=["queued"], expires_at=end)
    inbox = lab.inbox()
    timed = {"task": "sleep", "args": ["timed"], "delay": 600, "expires_at": end.isoformat()}
    lab.publish(timed, message_id="timed", reply_to=inbox)
    assert json.loads(lab.receive(inbox)[1])["state"] == "expired"
    lab.open_gate("open")
    with pytest.raises(JobExpired):
        queued.result(30)
    assert (lab.started(), queued.status().attempts) == (["busy"], [])


def test_sixteen_clients_race_for_one_key(on_both):
    lab = on_both
    lab.fleet()
    job = {"task": "gated", "args": ["once"], "key": "order-17"}
    barrier, handles, inbox = threading.Barrier(11), [], lab.inbox()

    def submit(client):
        barrier.wait()
        handles.append(client.submit(job))

    threads = [threading.Thread(target=submit, args=[lab.new_client()]) for _ in range(10)]
    for thread in threads:
        thread.start()
    barrier.wait()
    for n in range(6):
        named = {"message_id": f"bare{n}"} if n % 2 else {}
        lab.publish(job, reply_to=inbox, correlation_id=str(n), **named)
    for thread in threads:
        thread.join()
    until(lab.started)
    lab.open_gate("open")
    assert {handle.result(30) for handle in handles} == {"once"}
    lab.publish(job, reply_to=inbox, correlation_id="late")
    answers = {}
    while len(answers) < 7:
        properties, body = lab.receive(inbox)
        answers[properties.correlation_id] = json.loads(body)["result"]
    assert set(answers.values()) == {"once"}
    assert len({handle.status().id for handle in [*handles, lab.client.job("bare1")]}) == 1
    assert lab.client.submit("identity", args=[1], key="order-17").result(30) == 1
    assert lab.started() == ["once"]


def test_payment_cancels_an_orders_timeout_by_its_key(on_both):
    app, expired = on_both.app(), []

    @app.task
    def expire(order: int):
        expired.append(order)

    with app.running():
        paid = expire.options(delay=1800, key="order-1").submit(1)
        assert expire.cancel(key="order-1") == "cancelled"
        assert asyncio.run(expire.cancel_async(key="order-1")) == "already_finished"
        assert expire.cancel(key="order-2") == "pending"
        overtaken = expire.options(key="order-2").submit(2)
        expire.options(delay=0.05, key="order-3").submit(3).result(30)
        for job in (paid, overtaken):
            with pytest.raises(JobCancelled):
                job.result(30)
    assert expired == [3]


@either_client
def test_both_clients_move_and_cancel(lab, make):
    lab.server()
    client = make(lab)
    job = client.submit("noop", delay=60, key="k")
    job.move(delay=timedelta(days=1))
    assert job.status().run_at > datetime.now(UTC) + timedelta(hours=23)
    assert (client.cancel("noop", key="k"), job.cancel()) == ("cancelled", "already_finished")


def test_a_key_is_forgotten_with_its_job_and_a_replay_needs_no_new_one(on_both):
    lab = on_both
    lab.server(retention=0.3)
    lab.worker()
    job = lab.client.submit("fail.unless", args=["mended"], key="k", delay=0.01)
    assert lab.ended(job)["state"] == "failed"
    lab.open_gate("mended")
    lab.client.request("dead.replay", {"key": "k"})
    until(lambda: not lab.client.request("jobs.list")["jobs"])
    lab.client.submit("fail.unless", args=["mended"], key="k")
    until(lambda: len(lab.started()) == 3)
