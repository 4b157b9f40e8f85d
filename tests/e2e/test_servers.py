"""Several servers on one PostgreSQL database."""

import contextlib
import signal
import time

import httpx
import psycopg
import pytest

from broker_sched import InvalidJob, JobExpired
from broker_sched.store.backends import Postgres
from tests.support.lab import until
from tests.support.postgres import pgbouncer
from tests.support.proxy import Proxy


def servers(lab, count):
    return [
        server.says("server is ready") for server in [lab.start("server") for _ in range(count)]
    ]


def test_every_tick_makes_one_job_while_servers_die_and_freeze(on_postgres):
    lab = on_postgres
    killed, frozen, _ = servers(lab, 3)
    lab.worker()
    lab.client.request(
        "schedules.put", {"name": "s", "cron": "* * * * * *", "job": {"task": "tick"}}
    )
    faults = [(killed, signal.SIGKILL), (frozen, signal.SIGSTOP), (frozen, signal.SIGCONT)]
    for done, (server, number) in enumerate(faults, 1):
        until(lambda done=done: len(lab.started()) >= 2 * done, 60)
        server.popen.send_signal(number)
    until(lambda: len(lab.started()) >= 9, 60)
    lab.client.request("schedules.remove", {"name": "s"})
    ids = [job["id"] for job in lab.client.request("jobs.list", {"schedule": "s"})["jobs"]]
    until(lambda: len(set(lab.started())) == len(ids), 60)
    assert max(lab.started()) - min(lab.started()) + 1 == len(ids)


def test_joins_keys_and_results_work_across_servers(on_postgres):
    lab = on_postgres
    servers(lab, 3)
    lab.worker("--processes", 2)
    for n in range(40):
        job = lab.client.submit("identity", args=[n])
        assert (job.status().task, job.result(30)) == ("identity", n)
    steps = {name: {"task": "noop"} for name in "abcd"}
    runs = [
        lab.client.submit_run(
            {
                "name": "w",
                "steps": steps | {"join": {"task": "sleep", "args": [n], "after": [*steps]}},
            }
        )
        for n in range(30)
    ]
    for n in range(30):
        lab.publish({"task": "sleep", "args": ["keyed"], "key": "k", "id": str(n)})
    assert [run.result(60)["join"] for run in runs] == list(range(30))
    assert (lab.client.job("29").result(30), len(lab.started())) == ("keyed", 31)


def test_a_frozen_holder_loses_the_lock(on_postgres):
    lab = on_postgres
    lab.server()
    with contextlib.closing(psycopg.connect(lab.settings["database_url"])) as frozen:
        frozen.execute(f"SELECT pg_advisory_xact_lock({Postgres._LOCK})")
        job = lab.client.submit("noop", delay=600, expires_at="2020-01-01T00:00Z")
        with pytest.raises(JobExpired):
            job.result(60)


def test_a_server_waits_for_its_database_and_outlives_a_restart(on_postgres, postgres):
    lab = on_postgres
    postgres.stop()
    try:
        server = lab.start("server").says("waiting for the database")
    finally:
        postgres.start()
    server.says("server is ready")
    lab.worker()
    postgres.stop()
    try:
        job = lab.client.submit("identity", args=[1], delay=0.01)
        server.says("the database failed")
    finally:
        postgres.start()
    assert job.result(60) == 1
    assert "hunter2" not in server.output


def test_a_server_on_another_database_is_refused(on_postgres, postgres):
    lab = on_postgres
    first = lab.server()
    for other in (postgres.new_database(), f"sqlite:///{lab.database}"):
        assert "another server is running" in lab.cli("server", database_url=other).stderr
    first.stop()
    lab.server(database_url=postgres.new_database())


def test_text_that_postgresql_cannot_store_is_refused_and_harms_no_other_job(on_postgres):
    lab = on_postgres
    with pytest.raises(InvalidJob, match="its key contains the character NUL"):
        lab.client.submit("noop", key="a\0b")
    lab.fleet()
    for fields in ({"id": "a"}, {"id": "n\0l"}, {"id": "keyed", "key": "a\0b"}, {"id": "b"}):
        lab.publish({"task": "noop"} | fields)
    assert [lab.ended(name)["state"] for name in ("a", "b", "keyed")] == ["succeeded"] * 2 + [
        "failed"
    ]
    until(lambda: len(lab.client.request("dead.list", {"reason": "invalid_job"})["jobs"]) == 2)
    found = lab.client.request("jobs.wait", {"ids": ["a", "n\0l", "b"]})
    assert sorted(job["id"] for job in found["jobs"]) == ["a", "b"]
    assert lab.client.request("aside.list")["entries"] == []


def test_two_servers_make_a_fan_out_with_a_large_shared_argument(on_postgres):
    lab = on_postgres
    started = servers(lab, 2)
    lab.worker()
    shared = [{"n": n} for n in range(4000)]
    step = {"task": "swallow", "for_each": list(range(600)), "args": [shared]}
    assert lab.client.submit_run({"name": "w", "steps": {"a": step}}).result(150)["a"] == [2] * 600
    assert not any("the database failed" in server.output for server in started)


def test_a_peer_sends_nothing_again_after_a_transaction_that_outlasts_a_lease(on_postgres):
    lab = on_postgres
    with (
        Proxy(lab.url) as proxy,
        psycopg.connect(lab.settings["database_url"], autocommit=True) as db,
    ):
        owner = lab.server(url=proxy.url)
        job = lab.client.submit("noop", delay=3)
        until(lambda: job.status().state == "scheduled")
        proxy.is_down = True
        proxy.cut()
        until(lambda: db.execute("SELECT 1 FROM outbox WHERE routing_key = 'default'").fetchone())
        peer = lab.server()
        with db.transaction():
            db.execute(f"SELECT pg_advisory_xact_lock({Postgres._LOCK})")
            lapsed = "SELECT 1 FROM outbox WHERE leased_until < %s"
            until(lambda: db.execute(lapsed, [time.time() - 1]).fetchone())
        until(lambda: not db.execute(lapsed, [time.time()]).fetchone())
        assert lab.depth(lab.names.queue("default")) == 0, peer.output
        proxy.is_down = False
        owner.says("(publishing): connected again")
        until(lambda: not db.execute("SELECT 1 FROM outbox").fetchone())
        assert lab.depth(lab.names.queue("default")) == 1


def test_sessions_that_a_failover_left_read_only_are_replaced(on_postgres, postgres):
    lab = on_postgres
    url = lab.settings["database_url"]
    name = url.rpartition("/")[2]
    server = lab.server(http_port=0)
    lab.worker()

    def readiness():
        return httpx.get(f"{server.http_url}/readyz").json()["status"]

    with psycopg.connect(url, autocommit=True) as db:
        db.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        db.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
        job = lab.client.submit("identity", args=[1], delay=0.01)
        server.says("read-only transaction")
        until(lambda: readiness() == "the database takes no writes")
        db.execute(f"ALTER DATABASE {name} RESET default_transaction_read_only")
    assert job.result(60) == 1
    until(lambda: readiness() == "ok")


def test_two_servers_work_behind_a_pooler_in_transaction_mode(on_postgres):
    lab = on_postgres
    with pgbouncer(lab.settings["database_url"]) as url:
        lab.settings["database_url"] = url
        started = servers(lab, 2)
        lab.worker()
        lab.open_gate("open")
        steps = {
            "a": {"task": "exclusive", "for_each": [1, 2, 3]},
            "b": {"task": "noop", "after": "a"},
        }
        runs = [lab.client.submit_run({"name": "w", "steps": steps}) for _ in range(15)]
        assert [run.result(90)["a"] for run in runs] == [[1, 2, 3]] * 15
        assert not any("ERROR" in server.output for server in started)


def test_no_finished_step_runs_again_while_a_frozen_server_holds_its_entry(on_postgres):
    lab = on_postgres
    frozen = lab.server(url=f"{lab.url}?heartbeat=3")
    lab.server()
    killed = lab.worker(app="lasting:app")
    job = lab.client.submit("paused.twice")
    until(lambda: lab.started() == ["before"])
    with frozen.frozen():  # The broker gives it every second entry.
        lab.open_gate("before")
        until(lambda: "after" in lab.started())
        killed.stop(signal.SIGKILL)
        lab.open_gate("after")
        lab.worker(app="lasting:app", request_timeout=2)
        assert job.result(90) == list(range(6))
    assert lab.started() == ["before", *range(6), "after", "after"]
