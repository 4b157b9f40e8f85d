import contextlib
import json
import sqlite3
import time

import pytest

from broker_sched import JobNotFound
from tests.support.lab import until


def listed(lab, **wanted):
    return [job["id"] for job in lab.client.request("jobs.list", wanted)["jobs"]]


def test_a_job_shows_as_queued_with_no_worker(lab):
    lab.server()
    status = lab.client.submit("noop", priority=9).status()
    assert (status.state, status.task, status.priority, status.attempts) == (
        "queued",
        "noop",
        9,
        [],
    )


def test_a_job_behind_a_backlog_is_not_called_missing(lab):
    last = lab.client.submit_many([{"task": "noop"}] * 10_000)[-1]
    lab.start("server")
    assert lab.new_client(request_timeout=60).job(last.id).status().state == "queued"


def test_a_job_that_overtakes_a_backlog_is_not_called_missing(lab):
    """A quorum queue serves two bands of priority in turn, so no count proves anything there."""
    lab.client.submit_many([{"task": "noop", "priority": 7}] * 5000)
    job = lab.client.submit("noop", priority=7)
    lab.client.submit_many([{"task": "noop", "priority": 1}] * 3000)
    lab.start("server")
    found = lab.client.request("jobs.wait", {"ids": [job.id], "wait": 3}, timeout=60)
    assert found["missing"] == []
    assert job.status().state == "queued"


def test_large_jobs_and_results_are_all_recorded(lab):
    jobs = lab.client.submit_many({"task": "sleep", "args": [f"{n:900000}"]} for n in range(40))
    lab.fleet()
    done = []
    for job in jobs:
        job.add_done_callback(done.append)
    until(lambda: len(done) == 40, 60)
    assert [int(job.result()) for job in jobs] == list(range(40))


def test_junk_is_set_aside_and_its_neighbours_are_recorded(lab):
    event = {"id": "a", "state": "succeeded", "queue": "default", "finished_at": time.time()}
    junk = [b"junk", b"[" * 100_000, b'{"worker": "w", "events": [{"id": 1}]}']
    junk.append(
        json.dumps({"worker": "w", "events": [event | {"result": "?"}]})
        .encode()
        .replace(b'"?"', b"1e999")
    )
    job = lab.client.submit("noop")
    for body in junk:
        lab.publish(body, exchange=lab.names.events)
    lab.publish({"worker": "w", "events": [event | {"new": 1}], "v": 2}, exchange=lab.names.events)
    lab.server()
    assert (lab.ended("a")["state"], job.status().state) == ("succeeded", "queued")
    assert [lab.receive(lab.names.aside)[1] for _ in junk] == junk


def test_a_row_that_the_database_refuses_is_set_aside(lab):
    lab.server().stop()
    with contextlib.closing(sqlite3.connect(lab.database)) as database:
        database.execute(
            "CREATE TRIGGER picky BEFORE INSERT ON jobs WHEN new.id = 'bad' "
            "BEGIN SELECT RAISE(ABORT, 'no'); END"
        )
    lab.client.submit_many({"task": "noop", "id": name} for name in ("a", "bad", "b"))
    lab.server()
    assert json.loads(lab.receive(lab.names.aside)[1])["id"] == "bad"
    assert listed(lab) == ["b", "a"]


def test_nothing_is_acknowledged_while_the_database_is_locked(lab):
    server = lab.server()
    with contextlib.closing(sqlite3.connect(lab.database)) as database:
        database.execute("BEGIN IMMEDIATE")
        job = lab.client.submit("noop")
        server.says("database is locked").stop(9)
    lab.server()
    assert job.status().state == "queued"


def test_a_replays_outcome_stands_when_old_events_come_again(lab):
    lab.fleet()
    events, letters = lab.inbox(lab.names.events), lab.inbox(lab.names.dead)
    job = lab.client.submit("fail.unless", args=["mended"], priority=8)
    lab.ended(job)
    old = [lab.receive(events)[1] for _ in range(lab.depth(events))]
    letter, body = lab.receive(letters)
    lab.open_gate("mended")
    assert lab.client.request("dead.replay", {"ids": [job.id]}) == {"count": 1}
    assert job.result(30) == "mended"
    for batch in old:
        lab.publish(batch, exchange=lab.names.events)
    lab.publish(body, exchange=lab.names.dead, headers=letter.headers)
    assert lab.client.request("dead.replay", {"all": True}) == {"count": 0}
    status = job.status()
    assert (status.state, status.generation, status.priority, status.error) == (
        "succeeded",
        2,
        8,
        None,
    )
    assert [(a.generation, a.state) for a in status.attempts] == [(1, "failed"), (2, "succeeded")]


def test_a_bulk_replay_takes_each_dead_letter_once(lab):
    lab.fleet(log_level="info")
    lab.client.submit_many([{"task": "fail.unless", "args": ["never"]}] * 1200)

    def dead():
        return lab.client.request("dead.purge", {"all": True, "dry_run": True})["count"]

    until(lambda: dead() == 1200)
    assert lab.client.request("dead.replay", {"task": "fail.unless"}) == {"count": 1200}
    until(lambda: dead() == 1200)
    assert len(lab.started()) == 2400
    assert lab.client.request("dead.purge", {"all": True}) == {"count": 1200}
    assert listed(lab) == []


def test_pages_and_filters(lab):
    lab.server()
    lab.client.submit_many({"task": "ab"[n % 2], "id": str(n)} for n in range(7))
    lab.client.job("6").status()
    first = lab.client.request("jobs.list", {"limit": 2, "task": "a"})
    second = lab.client.request("jobs.list", {"limit": 2, "task": "a", "cursor": first["cursor"]})
    assert [job["id"] for job in first["jobs"] + second["jobs"]] == ["6", "4", "2", "0"]
    assert second["cursor"] is None
    assert listed(lab, task="a' OR '1'='1") == listed(lab, until="2020-01-01T00:00:00Z") == []
    assert listed(lab, ids=["1", "x"], state="queued", since="2020-01-01T00:00:00Z") == ["1"]


def test_retention_removes_old_final_jobs_only(lab):
    lab.server(retention=0.5)
    lab.worker()
    dead = lab.client.submit("fail.unless", args=["never"])
    retrying = lab.client.submit("unknown")
    lab.ended(dead)
    done = lab.client.submit("sleep", args=["a"])
    until(lambda: lab.started() == ["never", "a"] and listed(lab) == [retrying.id, dead.id])
    with pytest.raises(JobNotFound):
        done.result(30)


def test_secrets_are_masked_when_read_and_whole_when_run(lab):
    lab.fleet()
    kwargs = {"api_key": "hunter2", "nested": [{"Password": "hunter2"}], "db": "pg://u:hunter2@h/d"}
    job = lab.client.submit("echo", kwargs=kwargs)
    assert job.result(30) == [[], kwargs]
    assert "hunter2" not in json.dumps(job.status().job)


def test_a_second_server_is_refused(lab):
    lab.server()
    second = lab.cli("server", database_url=f"sqlite:///{lab.folder}/second.db")
    assert (second.returncode, "another server is running" in second.stderr) == (1, True)
    assert not (lab.folder / "second.db").exists()
