"""Somebody purged a queue."""

from concurrent.futures import ThreadPoolExecutor

from broker_sched.cli import bulk
from tests.support.lab import until


def test_what_a_purge_took_is_found_and_sent_again(on_both, cli):
    lab, queue = on_both, on_both.names.queue("default")
    worker = lab.fleet()
    retried = lab.client.submit("fail.when", args=["retried"])
    lab.client.submit("exclusive", args=["holder"])
    until(lambda: len(lab.started()) == 2)
    limited = lab.client.submit("exclusive", args=["limited"])
    until(lambda: limited.status().state == "waiting")
    lab.client.request("queues.pause", {"name": "default"})
    worker.says("paused queues: default")
    lab.open_gate("open")
    plain = lab.client.submit("add", args=[1, 2])
    run = lab.client.submit_run({"name": "w", "steps": {"a": {"task": "add", "args": [2, 2]}}})
    until(lambda: lab.depth(queue) == 4)
    assert lab.client.request("jobs.resend", {"all": True}) == {"count": 0}

    lab.channel.queue_purge(queue)
    lab.client.request("queues.resume", {"name": "default"})
    assert "If it was purged" in " ".join(cli("doctor").stdout.split())
    assert cli("jobs", "resend", "--queue", "default", "--yes").stdout == "Resent 4 jobs.\n"
    assert (plain.result(30), run.result(30)) == (3, {"a": 4})
    assert (limited.result(30), retried.result(30)) == ("limited", 2)
    assert lab.client.submit("exclusive", args=["next"]).result(30) == "next"


def test_a_forced_resend_leaves_what_was_submitted_while_it_asked(lab, cli, monkeypatch):
    lab.server()
    lab.client.submit("noop")
    lab.channel.queue_purge(lab.names.queue("default"))
    monkeypatch.setattr(bulk, "confirm", lambda _: lab.client.submit("noop"))
    assert cli("jobs", "resend", "--all", "--force").stdout == "Resent 1 job.\n"


def test_two_resends_at_once_send_a_job_once(lab):
    lab.server()
    lab.client.submit("noop")
    lab.channel.queue_purge(lab.names.queue("default"))
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(lambda _: lab.client.request("jobs.resend", {"all": True}), "ab")
    assert sorted(answer["count"] for answer in answers) == [0, 1]


def test_force_resends_from_a_queue_that_is_not_empty(lab, cli):
    lab.server()
    lost = lab.client.submit("noop")
    lab.channel.queue_purge(lab.names.queue("default"))
    assert "purged" in cli("queues", "list").output
    lab.client.submit("noop")
    refused = cli("jobs", "resend", lost.id)
    assert (refused.exit_code, "add --force" in refused.stderr) == (1, True)
    assert cli("jobs", "resend", lost.id, "--force").stdout == "Resent 1 job.\n"
    until(lambda: lab.depth(lab.names.queue("default")) == 2)
