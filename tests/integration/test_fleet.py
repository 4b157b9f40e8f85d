"""The worker registry, and `doctor`."""

import json
import signal
import sys
from datetime import UTC, datetime

import msgspec

from broker_sched.cli import checks
from broker_sched.protocol.fleet import ServerStatus, WorkerStatus
from tests.support.lab import QUEUE_TYPE, until
from tests.support.proxy import refusing_url


def test_a_silent_worker_is_lost_and_so_are_its_jobs(lab, cli):
    supervisor = lab.fleet()
    job = lab.client.submit("gated", args=["a"])

    def worker():
        return next(iter(json.loads(cli("workers", "list", "--json").stdout)), {})

    until(lambda: worker().get("running") == [job.id])
    assert f"running {job.id}" in cli("workers", "list").stdout
    assert job.status().state == "running"
    with supervisor.frozen():
        until(lambda: job.status().state == "queued", 60)
        assert (worker()["state"], worker()["running"]) == ("lost", [])
        assert "no heartbeat from" in cli("doctor").stdout
    until(lambda: job.status().state == "running")
    lab.open_gate("open")
    assert (job.result(30), lab.started()) == ("a", ["a"])
    supervisor.stop(signal.SIGTERM)
    until(lambda: cli("workers", "list").stdout == "No workers.\n")


def test_doctor_leads_from_nothing_to_a_healthy_fleet(lab, cli):
    def findings():
        done = cli("doctor", "--json")
        found = {f["check"]: f["fix"] for f in json.loads(done.stdout) if f["verdict"] == "problem"}
        assert done.exit_code == bool(found)
        return found

    lab.settings["request_timeout"] = 2
    assert "broker-sched setup" in findings()["topology"]
    lab.cli("setup")
    assert "broker-sched server" in findings()["server"]
    del lab.settings["request_timeout"]
    lab.server()
    lab.client.submit("noop")
    assert "worker APP --queue default" in until(findings)["queues"]
    lab.worker()
    until(lambda: not findings())
    verdicts = {line.split()[1]: line.split()[0] for line in cli("doctor").stdout.splitlines()}
    named = "broker permissions topology priority server tracker workers queues clocks"
    loose = {"priority": "warning"} if QUEUE_TYPE == "quorum" else {}
    assert verdicts == dict.fromkeys(named.split(), "ok") | loose


def test_doctor_names_a_queue_with_other_arguments(lab, cli):
    lab.cli("setup")
    lab.channel.queue_delete(lab.names.queue("default"))
    lab.channel.queue_declare(lab.names.queue("default"), durable=True)
    done = cli("doctor")
    assert (done.exit_code, "inequivalent arg" in done.stdout) == (1, True), (done, done.output)


def test_doctor_without_a_broker(lab, cli):
    with refusing_url() as url:
        lab.settings["url"] = url
        done = cli("doctor")
    assert (done.exit_code, "Fix: start RabbitMQ" in done.stdout) == (1, True)


def test_doctor_judges_versions_lag_and_clocks():
    now = datetime.now(UTC)
    versions = [checks.judge_version("b", v).verdict for v in [(3, 12, 14), (3, 13, 0)]]
    assert versions == ["problem", "ok"]
    names = dict.fromkeys(["name", "version", "namespace", "database"], "x")
    server = ServerStatus(
        **names, time=now, is_connected=True, tracker_backlog=9, tracker_lag=60, set_aside=2
    )
    assert [f.verdict for f in checks.judge_server(server)] == ["ok", "problem", "warning"]
    fields = {"name": "w", "state": "live", "host": "h", "version": "1", "slots": 1, "busy": 0}
    fields |= {"queues": [], "tasks": [], "running": [], "started_at": now, "seen_at": now}
    worker = msgspec.convert(fields | {"clock_skew": -30}, WorkerStatus)
    assert checks.judge_clocks(2, [worker]).detail == (
        "this machine is 2.0 s ahead of the server; w is 30.0 s behind the server"
    )


def test_shell_completion(cli):
    words = {"COMP_WORDS": "broker-sched jobs list --state fa", "COMP_CWORD": "4"}
    done = cli(prog_name="broker-sched", env={"_BROKER_SCHED_COMPLETE": "bash_complete"} | words)
    assert done.stdout == "plain,failed\n"


def test_help_imports_nothing_heavy(lab):
    done = lab.run(sys.executable, "-X", "importtime", "-m", "broker_sched", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert ("click" in imported, imported & {"pydantic", "pika", "sqlalchemy"}) == (True, set())
