from datetime import UTC, datetime

import msgspec
from click.testing import CliRunner

from broker_sched.cli import checks
from broker_sched.cli.main import main
from broker_sched.protocol.fleet import ServerStatus, Stall, WorkerStatus
from tests.support.proxy import refusing_url


def test_doctor_without_a_broker():
    with refusing_url() as url:
        done = CliRunner().invoke(main, ["doctor"], env={"BROKER_SCHED_URL": url})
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
    server.stalls, server.refusing = [Stall("relay", 12, "an alarm")], ["mail"]
    *_, stall, refusing, _ = checks.judge_server(server)
    assert stall[:3] == ("relay", "problem", "no progress for 12 s: an alarm")
    assert "'mail' refuses jobs" in refusing.detail
    fields = {"name": "w", "state": "live", "host": "h", "version": "1", "slots": 1, "busy": 0}
    fields |= {"queues": [], "tasks": [], "running": [], "started_at": now, "seen_at": now}
    worker = msgspec.convert(fields | {"clock_skew": -30}, WorkerStatus)
    assert checks.judge_clocks(2, [worker]).detail == (
        "this machine is 2.0 s ahead of the server; w is 30.0 s behind the server"
    )
