"""How late an unrelated timed job starts, and the server's memory, during large work."""

import os
import statistics
import time
from datetime import UTC, datetime

import sqlalchemy as sa

from benchmarks.harness import Harness, peak_megabytes, until
from benchmarks.rows import insert_jobs
from broker_sched.local.scratch import remove_namespace
from broker_sched.store import schema
from tests.support.postgres import Postgres

_PROBES_A_SECOND = 20
_LONGEST = 300


def _run_to_its_end(harness, steps):
    harness.worker()
    harness.client.request("runs.submit", {"name": "large", "steps": steps}, timeout=_LONGEST)
    until(lambda: harness.query("SELECT finished_at FROM runs"), pause=0.2)
    assert harness.query("SELECT state FROM runs") == "succeeded"


def _large_workflow(harness):
    steps = {str(n): {"task": "nothing", "after": [str(n // 10)] * bool(n)} for n in range(100_000)}
    return lambda: _run_to_its_end(harness, steps)


def _shared_result(harness):
    steps = {str(n): {"task": "nothing", "args": [{"$result": "root"}]} for n in range(1500)}
    steps["root"] = {"task": "text", "args": [900_000]}
    return lambda: _run_to_its_end(harness, steps)


def _change_all(op, rows, **row):
    def prepare(harness):
        insert_jobs(harness.engine, rows, **row)

        def change():
            assert harness.client.request(op, {"task": "old"}, timeout=_LONGEST)["count"] == rows

        return change

    return prepare


def _sweep(harness):
    insert_jobs(harness.engine, 1_000_000, state="succeeded", phase=2**62, finished_at=1)
    oldest = "SELECT min(finished_at) FROM jobs WHERE state = 'succeeded' AND finished_at > 0"
    return lambda: until(lambda: harness.query(oldest) != 1, pause=0.5)


_FAR_OFF = {"run_at": 4e9, "due_at": 4e9, "is_open": True}
CASES = {
    "workflow": ("a workflow of 100,000 steps", _large_workflow),
    "shared": ("1,500 steps that share 0.9 MB", _shared_result),
    "cancel": (
        "a cancel of 100,000 waiting jobs",
        _change_all("jobs.cancel_many", 100_000, state="scheduled", phase=2**31, **_FAR_OFF),
    ),
    "purge": (
        "a purge of 100,000 dead letters",
        _change_all("dead.purge", 100_000, state="failed", phase=2**62, finished_at=4e9),
    ),
    "sweep": ("a sweep of 1,000,000 old rows", _sweep),
}


def run(url):
    """`CASES` and `STORES` choose among the cases and the databases."""
    with Postgres() as postgres:
        for store in os.environ.get("STORES", "sqlite postgresql").split():
            for name in os.environ.get("CASES", " ".join(CASES)).split():
                settings = (
                    {"database_url": postgres.new_database()} if store == "postgresql" else {}
                )
                with Harness(url, 0, **settings) as harness:
                    title, prepare = CASES[name]
                    print(f"{store}, {title}: {_measure(harness, prepare)}", flush=True)


def _measure(harness, prepare):
    harness.callback(remove_namespace, harness.url, harness.namespace, ["probes"])
    harness.start("broker_sched", "setup", "--queue", "probes").wait()
    first = harness.server()
    harness.start("broker_sched", "worker", "benchmarks.contenders.ours:app", "--queue", "probes")
    harness.client.submit("nothing", queue="probes").result(60)
    start = time.time()
    times = (start + n / _PROBES_A_SECOND for n in range(_LONGEST * _PROBES_A_SECOND))
    harness.client.submit_many(
        {"task": "nothing", "queue": "probes", "run_at": datetime.fromtimestamp(at, UTC)}
        for at in times
    )[-1].status()
    # The rows are written behind the server's back, so none may run meanwhile.
    first.terminate()
    first.wait()
    work = prepare(harness)
    server = harness.server()
    overdue = "SELECT count(*) FROM jobs WHERE due_at < :now"
    until(lambda: not harness.query(overdue, now=time.time() - 0.2))
    time.sleep(0.5)

    began = time.time()
    work()
    ended = time.time()
    during = (schema.jobs.c.queue == "probes") & schema.jobs.c.run_at.between(began, ended)
    lateness = sa.select(schema.jobs.c.started_at - schema.jobs.c.run_at).where(during)

    def all_started():
        with harness.engine.connect() as connection:
            found = connection.scalars(lateness).all()
        return None not in found and [seconds * 1000 for seconds in found]

    late = until(all_started, pause=0.5)
    return (
        f"{ended - began:.0f} s; {len(late):,} timed jobs start {statistics.median(late):.0f} ms "
        f"late at p50, {statistics.quantiles(late, n=100, method='inclusive')[-1]:.0f} at p99, "
        f"{max(late):.0f} at most; server {peak_megabytes(server.pid):.0f} MB"
    )
