"""`doctor` and `queues list` agree on when a queue looks purged."""

import msgspec
import pytest

from broker_sched.cli import checks, queue_views
from broker_sched.protocol.fleet import QueueStatus


@pytest.mark.parametrize(
    ("counts", "depth", "workers", "busy", "expected"),
    [
        pytest.param({"queued": 1}, 0, 0, 0, True, id="no worker"),
        pytest.param({"queued": 1}, 0, 1, 0, True, id="an idle worker"),
        pytest.param({"queued": 3}, 0, 1, 2, True, id="more jobs than busy slots"),
        pytest.param({"queued": 2}, 0, 1, 2, False, id="jobs that have just started"),
        pytest.param({"queued": 3}, 1, 0, 0, False, id="messages in the broker"),
        pytest.param({"queued": 3}, None, 0, 0, False, id="an unknown depth"),
        pytest.param({"scheduled": 3}, 0, 0, 0, False, id="no queued job"),
    ],
)
def test_both_commands_give_the_same_hint(capsys, counts, depth, workers, busy, expected):
    queue = QueueStatus(
        "mail", paused=False, counts=counts, depth=depth, workers=workers, busy=busy
    )
    assert checks.looks_purged(queue) is expected

    fixes = [finding.fix or "" for finding in checks.judge_fleet([queue], workers=[])]
    assert any("purged" in fix for fix in fixes) is expected

    queue_views.show_queues([msgspec.to_builtins(queue)])
    assert ("purged" in capsys.readouterr().out) is expected


@pytest.mark.parametrize(("paused", "details"), [(False, []), (True, ["'mail' is paused"])])
def test_a_refusing_queue_looks_neither_purged_nor_ok(paused, details):
    queue = QueueStatus("mail", paused=paused, counts={"queued": 3}, depth=0)
    findings = checks.judge_fleet([queue], workers=[], refusing=["mail"])
    assert [finding.detail for finding in findings if finding.check == "queues"] == details
