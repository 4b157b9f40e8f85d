"""Several servers on one PostgreSQL database."""

import contextlib
import signal

import psycopg
import pytest

from broker_sched import JobExpired
from broker_sched.store.backends import Postgres
from tests.support.lab import until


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


def test_text_that_postgresql_refuses_is_set_aside(on_postgres):
    lab = on_postgres
    lab.client.submit_many({"task": "noop", "id": name} for name in ("a", "n\x00l", "b"))
    lab.fleet()
    assert [lab.ended(name)["state"] for name in "ab"] == ["succeeded"] * 2
    assert b"n\\u0000l" in lab.receive(lab.names.aside)[1]
