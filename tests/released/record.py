"""Records what this version stores and queues: `python -m tests.released.record VERSION`.

Do it once for each release that changes a format, and never edit an earlier recording.
"""

import contextlib
import json
import sqlite3
import sys
import tempfile
from pathlib import Path

import sqlalchemy as sa

from broker_sched.local.broker import LocalBroker
from tests.support.lab import ROOT, Lab, until

FOLDER = Path(__file__).parent
NAMESPACE = "released"
QUEUES = ("default", "tenants")


def _store(lab):
    """Jobs in every state that lasts."""
    client, server = lab.client, lab.server()
    worker = lab.worker()
    client.submit("add", args=[1, 2], id="succeeded").result(30)
    client.submit("fail", args=["retried", 1], id="retried").result(30)
    lab.ended(client.submit("fail.unless", args=["mend"], id="failed"))
    for job_id in ("scheduled", "alias"):
        client.submit("add", args=[2, 2], id=job_id, key="k", run_at="2999-01-01T00:00:00Z")
    client.submit("noop", id="cancelled", delay=3600).cancel()
    fan = {"task": "invert", "for_each": [1, 0], "kwargs": {"gate": "mend"}}
    steps = {"fan": fan, "join": {"task": "identity", "args": [{"$result": "fan"}]}}
    run = client.submit_run({"name": "w", "steps": steps}, id="failed-run")
    until(lambda: run.status().state == "failed")
    yearly = {"cron": "0 9 1 1 *", "timezone": "Europe/Berlin", "misfire": "skip"}
    client.request("schedules.put", {"name": "yearly", "job": {"task": "noop"}} | yearly)
    client.request("queues.pause", {"name": "later"})
    worker.stop()

    worker = lab.worker("--queue", "other", "--queue", "mail")
    for job_id in ("granted", "waiting"):
        needs = '[["pool", 1]]'
        body = {"task": "identity", "args": [job_id], "id": job_id}
        lab.publish(body, exchange=lab.names.admit, headers={"sched-limits": needs})
    steps = {
        "a": {"task": "add", "args": [1, 1]},
        "b": {"task": "identity", "args": [{"$result": "a"}]},
    }
    client.submit_run({"name": "w", "steps": steps}, id="running-run")
    worker.stop()
    client.submit("add", args=[3, 3], id="reported", queue="other").status()
    client.submit("odd", args=["exit"], id="dead-lettered", queue="other").status()
    client.submit("noop", id="doomed", queue="mail").cancel()
    server.stop()


def _since_0_2(lab):
    """Durable functions, flow control, logs, and a row in a user's outbox."""
    client, server = lab.client, lab.server()
    assert lab.cli("setup", "--queue", "tenants").returncode == 0
    worker = lab.worker(app="lasting:app")
    order = client.submit("order", args=["a", None], id="awaits-signal")
    client.submit("chatty", args=["a line"], id="logged").result(30)
    client.request("limits.set", {"name": "api", "rate": "3/s"})
    until(lambda: order.status().state == "waiting")
    worker.stop()
    for number in (1, 2):
        client.submit("identity", args=[number], id=f"burst-{number}", key="b", debounce=3e8)
    fair = {"task": "noop", "queue": "tenants", "fair_key": "17", "meta": {"tenant": 17}}
    client.submit_many(fair | {"id": f"fair-{number}"} for number in range(5))[-1].status()
    server.stop()

    assert lab.cli("outbox", "create", f"sqlite:///{lab.folder / 'shop.db'}").returncode == 0
    engine = sa.create_engine(f"sqlite:///{lab.folder / 'shop.db'}")
    with engine.begin() as connection:
        lab.app().submit_in(connection, {"task": "add", "args": [6, 6], "id": "in-outbox"})
    engine.dispose()


def _messages(lab):
    """What waits in the broker while there is no server."""
    lab.worker("--queue", "other").says("dead-lettered").stop()
    lab.client.submit("add", args=[4, 4], id="fresh")
    lab.client.submit("add", args=[5, 5], id="timed", delay=0.1)
    lab.publish({"op": "schedules.pause", "params": {"name": "yearly"}}, "", lab.names.control)
    names = lab.names
    for queue in (names.tracker, names.dead, names.control, *map(names.queue, QUEUES)):
        while (got := lab.channel.basic_get(queue, auto_ack=True))[0]:
            method, properties, body = got
            if method.exchange != names.jobs or queue == names.tracker:  # One publish made both.
                given = {name: value for name, value in vars(properties).items() if value}
                yield {
                    "exchange": method.exchange.removeprefix(f"{NAMESPACE}."),
                    "key": method.routing_key,
                    "properties": given,
                    "body": body.decode().replace(f"{ROOT}/", ""),
                }


def _dump(database, tables_with_errors=()):
    with contextlib.closing(sqlite3.connect(database)) as store:
        for table in tables_with_errors:
            relative = "CAST(replace(CAST(error AS TEXT), ?, '') AS BLOB)"
            store.execute(f"UPDATE {table} SET error = {relative}", [f"{ROOT}/"])
        return "\n".join(store.iterdump()) + "\n"


def main(version):
    (target := FOLDER / version).mkdir()
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalBroker(Path(folder)) as broker,
        Lab(broker.url, Path(folder), NAMESPACE) as lab,
    ):
        _since_0_2(lab)
        _store(lab)
        (target / "messages.json").write_text(json.dumps(list(_messages(lab)), indent=1) + "\n")
        (target / "store.sql").write_text(_dump(lab.database, ("jobs", "failed_attempts")))
        (target / "outbox.sql").write_text(_dump(lab.folder / "shop.db"))


if __name__ == "__main__":
    main(*sys.argv[1:])
