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
        assert lab.cli("setup").returncode == 0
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
