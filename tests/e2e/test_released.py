"""Programs and data from every release keep working."""

import contextlib
import json
import sqlite3

import pika
import pytest

from tests.released import record
from tests.support.lab import Lab, until


@pytest.mark.parametrize(
    "file", sorted(record.FOLDER.glob("*/store.sql")), ids=lambda f: f.parent.name
)
def test_what_a_release_stored_and_queued_goes_on(broker_url, tmp_path, file):
    with Lab(broker_url, tmp_path) as lab:
        with contextlib.closing(sqlite3.connect(lab.database)) as store:
            store.executescript(
                file.read_text().replace(f"'{record.NAMESPACE}", f"'{lab.namespace}")
            )
        assert lab.cli("setup", "--queue", "tenants").returncode == 0
        for message in json.loads(file.with_name("messages.json").read_text()):
            exchange = f"{lab.namespace}.{message['exchange']}"
            properties = pika.BasicProperties(**message["properties"])
            lab.channel.basic_publish(exchange, message["key"], message["body"], properties)
        lab.server(retention="10000d", dead_retention="10000d")
        lab.worker()
        client, job = lab.client, lab.client.job

        results = {"succeeded": 3, "retried": 2, "reported": 6, "fresh": 8, "timed": 10}
        results |= {"granted": "granted", "waiting": "waiting"}
        assert {name: job(name).result(30) for name in results} == results
        assert "attempt 1 of retried" in job("retried").status().attempts[0].error.traceback
        assert lab.ended("dead-lettered")["error"]["type"] == "SystemExit"
        assert job("cancelled").status().state == job("doomed").status().state == "cancelled"
        assert client.get_run("running-run").result(30) == {"a": 2, "b": 2}
        assert until(lambda: client.request("schedules.get", {"name": "yearly"})["paused"])
        assert [q["name"] for q in client.request("queues.list")["queues"] if q["paused"]] == [
            "later"
        ]

        lab.open_gate("mend")
        client.request("dead.replay", {"ids": ["failed"]})
        client.get_run("failed-run").resume()
        job("alias").move(delay=0)
        assert (job("failed").result(30), job("scheduled").result(30)) == ("mended", 4)
        assert client.get_run("failed-run").result(30)["join"] == [1, "mended"]
        if file.parent.name != "0.1":
            check_what_came_with_0_2(lab, file.with_name("outbox.sql"))


def check_what_came_with_0_2(lab, outbox):
    client, job = lab.client, lab.client.job
    lab.worker("--queue", ",".join(record.QUEUES), app="lasting:app")
    job("awaits-signal").signal("approval", "yes")
    job("burst-1").move(delay=0)
    assert job("awaits-signal").result(60) == [2030, "yes", 3, 1]
    assert "a charge" not in lab.started()
    assert job("burst-2").result(30) == 2

    tenant = [each["id"] for each in client.request("jobs.list", {"meta": {"tenant": 17}})["jobs"]]
    assert [job(job_id).result(30) for job_id in tenant] == [None] * 5
    assert "a line, in attempt 1" in lab.cli("jobs", "logs", "logged").stdout
    assert "3/s" in lab.cli("limits", "list").stdout
    assert "api" in lab.cli("audit").stdout

    with contextlib.closing(sqlite3.connect(lab.folder / "shop.db")) as shop:
        shop.executescript(outbox.read_text())
    lab.start("outbox", "relay", f"sqlite:///{lab.folder / 'shop.db'}")
    until(lambda: "in-outbox" in {each["id"] for each in client.request("jobs.list")["jobs"]})
    assert job("in-outbox").result(30) == 12
