import contextlib
import sqlite3
import textwrap
import time
from datetime import UTC, datetime

import pytest

from broker_sched import RequestFailed, Workflow, current_job
from tests.support.lab import until

APP = """
    from broker_sched import App
    app = App({name!r})
    task = app.task(name="noop")(lambda: None)
    for name in {schedules!r}:
        app.schedule(name, task, cron={cron!r})
"""


def test_a_schedule_starts_jobs_and_runs_that_know_their_tick(on_both):
    app, seen = on_both.app(), []

    @app.task
    def note(label: str, tick: datetime | None = None):
        seen.append((label, tick, current_job().tick))

    flow = Workflow("flow")
    flow.step("only", note, "run", flow.param("tick"))
    app.schedule("job", note.prepare("job"), every=0.25)
    app.schedule("run", flow, cron="* * * * * *", overlap="skip")
    with app.running():
        until(lambda: [label for label, *_ in seen].count("run") >= 2)
    assert all(tick.timestamp() % 0.25 == 0 for _, _, tick in seen)
    assert all(param == tick for label, param, tick in seen if label == "run")
    assert {label for label, *_ in seen} == {"job", "run"}


def test_a_sync_changes_only_its_own_app_and_keeps_a_pause(on_both):
    lab = on_both

    def write(name, schedules, cron="@yearly"):
        source = APP.format(name=name, schedules=schedules, cron=cron)
        (lab.folder / "mine.py").write_text(textwrap.dedent(source))

    write("shop", ["kept", "deleted"])
    lab.start("server", "mine:app").says("server is ready")
    lab.client.request("schedules.put", {"name": "manual", "every": 1e6, "job": {"task": "noop"}})
    lab.client.request("schedules.pause", {"name": "kept"})
    write(None, ["foreign"])
    assert lab.cli("schedules", "sync", "mine").stdout == "Schedules: 1 changed, 0 removed.\n"
    write("shop", ["kept"], "@daily")
    assert lab.cli("schedules", "sync", "mine").stdout == "Schedules: 1 changed, 1 removed.\n"
    found = {s["name"]: s for s in lab.client.request("schedules.list")["schedules"]}
    assert {name: s["app"] for name, s in found.items()} == {
        "foreign": "mine",
        "kept": "shop",
        "manual": None,
    }
    assert (found["kept"]["paused"], found["kept"]["schedule"]["cron"]) == (True, "@daily")
    write("shop", ["foreign"])
    assert "belongs to app 'mine'" in lab.cli("schedules", "sync", "mine").stderr
    write("shop", ["manual"])
    assert "was made at run time" in lab.cli("schedules", "sync", "mine").stderr


def test_a_backfill_fires_each_missing_tick_once_and_in_order(on_both):
    lab = on_both
    lab.fleet()
    schedule = {"name": "s", "cron": "0 9 * * *", "job": {"task": "tick"}, "overlap": "skip"}
    lab.client.request("schedules.put", schedule)
    lab.client.request("schedules.pause", {"name": "s"})

    def backfill(since, until):
        return lab.client.request(
            "schedules.backfill", {"name": "s", "since": since, "until": until}
        )["ids"]

    ids = backfill("2024-01-01T09:00:00Z", "2024-01-04T09:00:00Z")
    assert ids == [f"s@2024-01-0{day}T09:00:00Z" for day in (1, 2, 3)]
    assert backfill("2024-01-01T00:00:00Z", "2024-01-05T00:00:00Z") == ["s@2024-01-04T09:00:00Z"]
    lab.client.job("s@2024-01-04T09:00:00Z").result(30)
    assert [datetime.fromtimestamp(tick, UTC).day for tick in lab.started()] == [1, 2, 3, 4]
    with pytest.raises(RequestFailed, match="more than 10,000 ticks"):
        backfill("1980-01-01T00:00:00Z", "2024-01-01T00:00:00Z")


@pytest.mark.parametrize("kind", ["job", "workflow"])
def test_a_waiting_tick_can_be_read_and_cancelled(on_both, kind):
    lab = on_both
    lab.fleet()
    job = {"task": "gated", "args": ["x"]}
    work = job if kind == "job" else {"name": "w", "steps": {"a": job}}
    find = lab.client.job if kind == "job" else lab.client.get_run
    for name in ("kept", "removed"):
        lab.client.request(
            "schedules.put", {"name": name, "cron": "@yearly", kind: work, "overlap": "queue"}
        )
    _, second, third, _, dropped = (
        find(lab.client.request("schedules.trigger", {"name": name})["ids"][0])
        for name in ["kept"] * 3 + ["removed"] * 2
    )
    assert (second.status().state, second.cancel()) == ("waiting", "cancelled")
    lab.client.request("schedules.remove", {"name": "removed"})
    lab.open_gate("open")
    third.result(30)
    assert [second.status().state, dropped.status().state] == ["cancelled", "cancelled"]
    assert len(lab.started()) == 3


def test_a_server_corrects_and_logs_a_next_time_that_a_release_misread(lab):
    server = lab.server()
    given = {"name": "aws", "cron": "0 7 1 1 ? *", "job": {"task": "noop", "timeout": "5m"}}
    right = lab.client.request("schedules.put", given)["next_at"]
    server.stop()
    with contextlib.closing(sqlite3.connect(lab.database)) as store, store:
        store.execute("UPDATE schedules SET next_at = ?", [int(time.time()) // 60 * 60 + 86_401])
    lab.server().says(f"misread its cron expression, so its next tick is now {right}")
    assert lab.client.request("schedules.get", {"name": "aws"})["next_at"] == right
