"""The contract, from clients that know nothing of ours."""

import json
import shutil
import struct
import time

import pika
import pytest

from tests.support.lab import ROOT, Lab, missing, until
from tests.support.schemas import conforms


def call(lab, job, queue="default", exchange=None, **properties):
    inbox = lab.inbox()
    lab.publish(job, queue, exchange, reply_to=inbox, correlation_id="c1", **properties)
    answer, body = lab.receive(inbox)
    assert answer.correlation_id == "c1"
    return conforms("response" if exchange else "reply", json.loads(body))


def request(lab, op, **params):
    return call(lab, {"op": op, "params": params}, "", lab.names.control)


def test_bare_pika_submits_and_asks(lab):
    lab.fleet()
    events = lab.inbox(lab.names.events)
    reply = call(lab, {"task": "add", "args": [1], "kwargs": {"b": 2}}, message_id="m1", priority=7)
    assert reply == {"id": "m1", "state": "succeeded", "result": 3, "error": None, "reason": None}
    status = conforms("job-status", request(lab, "jobs.get", id="m1", wait=30)["result"])
    assert (status["result"], status["priority"], status["job"]["args"]) == (3, 7, [1])
    assert conforms("events", json.loads(lab.receive(events)[1]))["events"][0]["id"] == "m1"
    failed = call(lab, {"task": "fail", "args": ["a"], "max_retries": 1, "id": "b"}, message_id="m")
    assert (failed["id"], failed["state"]) == ("b", "failed")
    assert failed["error"] == {"type": "ValueError", "message": "attempt 2 of a"}


def test_amqp_publish(lab):
    if not shutil.which("amqp-publish"):
        missing("amqp-publish is not installed (Debian's amqp-tools)")
    lab.fleet()
    command = ["amqp-publish", "--url", lab.url, "-e", lab.names.jobs, "-r", "default", "-p"]
    done = lab.run(*command, stdin='{"task": "fail", "args": ["a", 1]}\n')
    assert done.returncode == 0, done.stderr
    (job,) = until(lambda: lab.client.request("jobs.list", {"state": "succeeded"})["jobs"])
    status = lab.ended(job["id"])
    assert (status["result"], status["job"]["args"], len(status["attempts"])) == (2, ["a", 1], 2)
    assert len(lab.client.request("jobs.list")["jobs"]) == 1


def test_node_amqplib(lab):
    if not (ROOT / "tests/node/node_modules").exists():
        missing("amqplib is not installed: npm install --prefix tests/node --no-package-lock")
    lab.fleet()
    done = lab.run("node", ROOT / "tests/node/submit.js", '{"task": "add", "args": [20, 22]}')
    assert json.loads(done.stdout)["result"] == 42, done.stderr


FOREIGN = [
    (b"hello", "unreadable", "not UTF-8 JSON"),
    (b'{"task": "\xff"}', "unreadable", "not UTF-8 JSON"),
    (b"", "unreadable", "empty"),
    (b"[1, 2]", "invalid_job", "Expected `object`"),
    (b'{"task": "add", "arg": []}', "invalid_job", "did you mean 'args'"),
    (b'{"task": "add", "args": ["one", 2]}', "invalid_arguments", "argument 'a'"),
    (b'{"task": "add", "args": [1e999, 2]}', "invalid_job", "out of range"),
    (b'{"task": "noop", "run_at": "2027-01-01"}', "invalid_job", "ambiguous"),
    (b'{"task": "noop", "args": ' + b"[" * 200_000, "too_large", "deeper than 64"),
    (b'{"task": "noop", "args": ["' + b"x" * 2**20 + b'"]}', "too_large", "over the limit"),
]


def test_what_cannot_run_is_dead_lettered_intact_with_the_cause(lab):
    server, worker = lab.server(), lab.worker()
    letters = lab.inbox(lab.names.dead)
    for body, reason, cause in FOREIGN:
        reply = call(lab, body)
        properties, letter = lab.receive(letters)
        assert (reply["reason"], properties.headers["reason"], letter) == (reason, reason, body)
        assert cause in lab.ended(reply["id"])["error"]["message"]
    assert len(lab.client.request("dead.list")["jobs"]) == len(FOREIGN)
    assert "lost the broker" not in server.output + worker.output


def test_odd_properties_stop_nothing(lab):
    server, worker = lab.server(), lab.worker()
    job = {"task": "fail", "args": ["a", 1]}
    for properties in [
        {"message_id": b"\xff\x00\xfe"},
        {"timestamp": time.time_ns() // 1000, "message_id": "t"},
        {"priority": 255, "content_type": "text/plain"},
        {"headers": {"sched-attempt": "many", "sched-suspect": -1, "x-death": 7, "reason": []}},
        {"headers": {"sched-submitted-ms": 2**62, "big": "x" * 100_000}, "message_id": "h"},
        {"message_id": "nul\x00 and ' quote"},
    ]:
        reply = call(lab, job, **properties)
        assert reply["result"] == lab.ended(reply["id"])["result"] == 2
    assert (
        call(lab, b'\xef\xbb\xbf{"task": "noop", "priority": "HIGH"}\r\n')["state"] == "succeeded"
    )
    lab.publish({"task": "noop", "id": "r"}, reply_to="no such queue")
    assert lab.ended("r")["state"] == "succeeded"
    assert "lost the broker" not in server.output + worker.output


def test_the_tracker_answers_for_an_unroutable_job_and_a_replay_runs_it(lab):
    lab.server()
    reply = call(lab, {"task": "add", "args": [1, 2]}, "later", headers={"reason": "mine"})
    assert (reply["state"], reply["reason"]) == ("failed", "unroutable")
    assert "no queue 'later'" in reply["error"]["message"]
    assert call(lab, {"task": "noop"}, b"\xff")["reason"] == "unroutable"
    lab.worker("--queue", "later")
    assert request(lab, "dead.replay", queue="later") == {"result": {"count": 1}}
    assert lab.ended(reply["id"])["result"] == 3


def test_the_tracker_answers_for_what_the_broker_drops(lab):
    lab.server()
    assert call(lab, {"task": "noop", "id": "a"}, expiration="50")["state"] == "expired"
    lab.publish({"task": "noop", "id": "b"})
    lab.channel.basic_reject(
        lab.channel.basic_get(lab.names.queue("default"))[0].delivery_tag, False
    )
    assert (lab.ended("a")["state"], lab.ended("b")["reason"]) == ("expired", "rejected")


@pytest.fixture(scope="module")
def served(broker_url, tmp_path_factory):
    """A lab with a server, for tests that change nothing in it."""
    with Lab(broker_url, tmp_path_factory.mktemp("served")) as lab:
        lab.server()
        yield lab


@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        (b"{", "invalid_request", "not UTF-8 JSON"),
        ({"params": {}}, "invalid_request", "`op`"),
        ({"op": "jobs.get", "params": {"ids": ["a"]}}, "invalid_request", "did you mean 'id'"),
        ({"op": "jobs.get", "params": {"id": "a"}}, "not_found", "no job 'a'"),
        (
            {"op": "jobs.list", "params": {"since": "2027-01-01T00:00:00"}},
            "invalid_request",
            "timezone",
        ),
        ({"op": "dead.purge"}, "invalid_request", "set all to true"),
        ({"op": "__init__"}, "unknown_op", "no operation"),
    ],
)
def test_a_bad_request_is_refused(served, body, code, cause):
    error = call(served, body, "", served.names.control)["error"]
    assert error["code"] == code
    assert cause in error["message"]


def test_headers_that_pika_cannot_read_lose_no_job(lab, monkeypatch):
    lab.fleet()
    table = b""
    for _ in range(40):
        table = b"\x01aF" + struct.pack(">I", len(table)) + table
    with monkeypatch.context() as patch:  # pika will not write them either.
        encoded = [struct.pack(">HI", pika.BasicProperties.FLAG_HEADERS, len(table)), table]
        patch.setattr(pika.BasicProperties, "encode", lambda _: list(encoded))
        lab.publish({"task": "add", "args": [1, 2], "id": "deep"})
    assert lab.ended("deep")["result"] == 3
