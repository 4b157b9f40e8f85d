"""A message, queue or connection that fails holds up only itself, and the server says so."""

import contextlib
import json
import socket
import sqlite3
from urllib.parse import urlsplit

import httpx
import pytest

from broker_sched.cli import bulk
from broker_sched.web.connections import MOST_CONNECTIONS
from tests.support.lab import until
from tests.support.proxy import Proxy

PICKY = (
    "CREATE TRIGGER picky BEFORE INSERT ON jobs WHEN new.id LIKE 'bad%' "
    "BEGIN SELECT RAISE(ABORT, 'not this one'); END"
)


def execute(lab, statement):
    with contextlib.closing(sqlite3.connect(lab.database)) as database:
        database.execute(statement)


def entries(lab):
    return lab.client.request("aside.list")["entries"]


def readiness(server):
    return httpx.get(f"{server.http_url}/readyz", timeout=30).json()["status"]


def test_a_full_queue_holds_up_only_its_own_jobs(on_both, cli):
    lab, mail = on_both, on_both.names.queue("mail")
    server = lab.server(http_port=0)
    limit = {"x-queue-type": "classic", "x-max-length": 5, "x-overflow": "reject-publish"}
    lab.channel.queue_declare(mail, durable=True, arguments=limit)
    lab.channel.queue_bind(mail, lab.names.route, "mail")
    for n in range(8):
        lab.publish({"task": "noop", "id": str(n), "delay": 0}, "mail", lab.names.admit)
    server.says("'mail' refuses messages")
    lab.worker()
    assert lab.client.submit("identity", args=[1], delay=0.1).result(30) == 1

    report = " ".join(cli("doctor").stdout.split())
    assert ("'mail' refuses jobs" in report, "purged" in report) == (True, False)
    assert (
        'broker_sched_queue_refusing{queue="mail"} 1'
        in httpx.get(f"{server.http_url}/metrics").text
    )
    assert readiness(server) == "ok"
    server.stop()
    lab.server()
    assert [json.loads(lab.receive(mail)[1])["id"] for _ in range(8)] == list("01234567")
    until(lambda: not lab.client.request("server.get")["refusing"])
    assert lab.depth(mail) == 0


def test_a_message_that_is_set_aside_is_listed_and_tried_again_or_discarded(lab, cli, monkeypatch):
    lab.server()
    execute(lab, PICKY)
    job = lab.client.submit("identity", args=[1], id="bad", delay=0)
    until(lambda: entries(lab))
    lab.publish(b"junk", exchange=lab.names.events)
    junk, refused = until(lambda: len(found := entries(lab)) == 2 and found)
    assert "not this one" in cli("aside", "list").stdout
    assert refused["cause"].startswith("job 'bad' of task 'identity': ")
    assert cli("aside", "retry", refused["id"]).exit_code == 1

    execute(lab, "DROP TRIGGER picky")
    report = "Tried again: 1. What fails again goes back to `aside list`.\n"
    assert cli("aside", "retry", "--all").stdout == report
    assert "add --yes" in cli("aside", "discard", "--all").output
    lab.worker()
    assert job.result(30) == 1

    def agree_late(action):
        assert action.endswith("(1)")
        lab.publish(b"later junk", exchange=lab.names.events)
        until(lambda: len(entries(lab)) == 2)

    monkeypatch.setattr(bulk, "confirm", agree_late)
    assert cli("aside", "discard", "--all").stdout == "Discarded: 1.\n"
    (later,) = entries(lab)
    assert later["id"] != junk["id"]
    assert cli("aside", "discard", later["id"]).stdout == "Discarded: 1.\n"
    assert (entries(lab), lab.client.request("server.get")["set_aside"]) == ([], 0)


def test_what_an_earlier_release_left_in_the_queue_can_be_tried_again(lab):
    assert lab.cli("setup").returncode == 0
    lab.publish({"task": "noop", "id": "a", "delay": 600}, exchange=lab.names.admit)
    method = until(lambda: lab.channel.basic_get(lab.names.tracker)[0])
    lab.channel.basic_reject(method.delivery_tag, requeue=False)
    until(lambda: lab.depth(lab.names.aside))
    lab.server()
    assert len(until(lambda: entries(lab))) == 1
    assert lab.client.request("aside.retry", {"all": True}) == {"count": 1}
    assert lab.client.job("a").status().state == "scheduled"
    until(lambda: lab.depth(lab.names.aside) == 0)


def test_a_stalled_tracker_is_named_with_its_cause(lab):
    server = lab.server(http_port=0)
    with contextlib.closing(sqlite3.connect(lab.database)) as database:
        database.execute("BEGIN IMMEDIATE")
        lab.client.submit("noop")

        def causes():
            return {
                each["service"]: each["cause"]
                for each in lab.client.request("server.get")["stalls"]
            }

        until(lambda: "database is locked" in causes().get("tracker", ""))
        assert "database" in readiness(server)
        assert (
            'stalled_seconds{service="tracker"} 0.0'
            not in httpx.get(f"{server.http_url}/metrics").text
        )
    until(lambda: readiness(server) == "ok", 60)


def test_a_pause_is_refused_while_the_broker_is_away(lab):
    with Proxy(lab.url) as proxy:
        server = lab.server(url=proxy.url, http_port=0)
        proxy.is_down = True
        proxy.cut()
        server.says("lost the broker")
        answer = httpx.post(f"{server.http_url}/api/v1/queues/default/pause", timeout=30)
        assert (answer.status_code, "cannot tell the workers" in answer.text) == (503, True)
        proxy.is_down = False
        (queue,) = lab.client.request("queues.list", timeout=60)["queues"]
        assert not queue["paused"]


@pytest.fixture
def connect(lab):
    server = lab.server(http_port=0)
    address = urlsplit(server.http_url)
    return server, lambda: lab.enter_context(
        socket.create_connection((address.hostname, address.port), 30)
    )


def test_silent_connections_make_room_for_a_probe(connect):
    server, new_connection = connect
    first, *_ = [new_connection() for _ in range(MOST_CONNECTIONS + 10)]
    assert httpx.get(f"{server.http_url}/healthz").status_code == 200
    with contextlib.suppress(ConnectionResetError):
        assert first.recv(1) == b""


def test_unfinished_uploads_are_capped_and_small_requests_go_on(connect):
    server, new_connection = connect
    head = b"POST /api/v1/runs HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    uploads = [new_connection() for _ in range(6)]
    for upload in uploads:
        upload.sendall(head + b"Content-Length: 15000000\r\n\r\n" + b" " * 14_000_000)
    assert b" 503 " in uploads[-1].recv(100)
    assert httpx.post(f"{server.http_url}/api/v1/jobs", json={"task": "t"}).status_code == 202
