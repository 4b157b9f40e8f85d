"""A job that runs once on every worker."""

import asyncio
import json

import httpx
import pytest

from broker_sched import RequestFailed, RunFailed
from tests.support.lab import until


@pytest.fixture
def server(lab):
    server = lab.server(http_port=0)
    for queue in ("default", "other"):
        lab.worker("-q", queue, "--concurrency", 1, app="flowing:app")
    lab.worker(app="broker_sched.bare:app")
    until(lambda: len(lab.client.request("workers.list")["workers"]) == 3)
    return server


def task(lab, name="where", **options):
    return lab.app().task(name=name, **options)(lambda label, failures=0, gate=None: None)


def test_every_worker_that_has_the_task_gets_a_shard(lab, server, cli):
    data = {"$result": "is only data"}
    results = task(lab, queue="mail", debounce=5).broadcast(data).result(30)
    fleet = [
        w["name"] for w in lab.client.request("workers.list")["workers"] if "where" in w["tasks"]
    ]
    assert results == {name: [data, [index, 2]] for index, name in enumerate(fleet)}
    assert len({entry["pid"] for entry in lab.ledger()}) == len(lab.ledger()) == 2

    async def in_children():
        return await (await task(lab, "where.in.child").broadcast_async("a")).result(30)

    expected = [["a", [0, 2]], ["a", [1, 2]]]
    assert list(asyncio.run(in_children()).values()) == expected
    shown = json.loads(cli("submit", "where", "a", "--broadcast", "--wait", "--json").stdout)
    assert [step["result"] for step in shown["steps"]] == expected
    answer = httpx.post(
        f"{server.http_url}/api/v1/jobs/broadcast", json={"task": "where", "args": ["a"]}
    )
    assert answer.status_code == 202
    assert list(lab.client.get_run(answer.json()["id"]).result(30).values()) == expected

    assert list(task(lab).options(queue="other").broadcast("a").result(30).values()) == [
        ["a", [0, 1]]
    ]
    assert lab.client.submit("where", args=["a"]).result(30) == ["a", None]
    once = task(lab).options(key="k")
    assert once.broadcast("a").id == once.broadcast("b").id


def test_retries_permits_and_a_resume_stay_with_their_worker(lab, server):
    run = task(lab, "where.in.turn").broadcast("a", 2)
    assert list(run.result(30).values()) == [["a", [0, 2]], ["a", [1, 2]]]
    pids = [entry["pid"] for entry in lab.ledger()]
    assert sorted(map(pids.count, set(pids))) == [3, 3]

    run = lab.client.get_run(
        lab.client.request("jobs.broadcast", {"task": "fail.unless", "args": ["x"]})["id"]
    )
    with pytest.raises(RunFailed, match="KeyError"):
        run.result(30)
    lab.open_gate("x")
    run.resume()
    assert list(run.result(30).values()) == ["mended"] * 2


def test_a_shard_waits_for_a_slot_and_can_be_cancelled_there(lab, server):
    lab.client.submit("gated", args=["busy"])
    until(lab.started)
    run = task(lab).broadcast("a")
    until(lambda: run.status().counts.get("succeeded"))
    assert "@" not in "".join(q["name"] for q in lab.client.request("queues.list")["queues"])
    run.cancel()
    with pytest.raises(RunFailed, match="cancelled"):
        run.result(30)
    assert lab.started() == ["busy", "a"]


def test_a_schedule_broadcasts_and_nonsense_is_refused(lab, server, cli):
    assert not cli(
        "schedules", "create", "s", "where", "a", "--every", "1h", "--broadcast"
    ).exit_code
    (run_id,) = lab.client.request("schedules.trigger", {"name": "s"})["ids"]
    assert len(lab.client.get_run(run_id).result(30)) == 2
    assert "/runs/show" in httpx.get(f"{server.http_url}/schedules/show?name=s").text
    for job, message in [
        ({"task": "wher"}, "no live worker has task 'wher'.*where"),
        ({"task": "where", "queue": "mail"}, "serves queue 'mail'"),
        ({"task": "where", "key": "k", "debounce": 1}, "takes no debounce"),
        ({"task": "where", "id": "a/b"}, "a run's id"),
    ]:
        with pytest.raises(RequestFailed, match=message):
            lab.client.request("jobs.broadcast", job)
