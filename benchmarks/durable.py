"""Durable functions beside DBOS on one PostgreSQL, and what a million sleeping ones cost."""

import json
import statistics
import subprocess
import sys
import time

import psutil
import sqlalchemy as sa

from benchmarks.harness import Harness, peak_megabytes, until
from broker_sched.store import schema
from tests.support.postgres import Postgres

FUNCTIONS, SLEEPERS = 3000, 1_000_000
_APP = "benchmarks.contenders.ours_durable:app"
_DBOS_SETTINGS = [(1, 4), (1, 16), (2, 4), (2, 16)]
"""Processes, and threads in each. The best counts."""


def run(url):
    with Postgres() as postgres:
        with Harness(url, 0, database_url=postgres.new_database()) as harness:
            theirs_alone = json.loads(_dbos(harness, "alone").communicate()[0])
            theirs = max((_dbos_rate(harness, *each), each) for each in _DBOS_SETTINGS)
        with Harness(url, FUNCTIONS, database_url=postgres.new_database()) as harness:
            _start(harness)
            print(f"DBOS: {theirs[0]:,.0f} of ten steps a second; processes, threads: {theirs[1]}")
            for task, kind in (("loop", "def"), ("loop_async", "async def")):
                rate = statistics.median(_our_rate(harness, task) for _ in range(3))
                print(f"ours, as {kind}: {rate:,.0f}, which is {rate / theirs[0]:.1f}x")
            alone = {count: _median_of(harness, "loop", count) / count for count in (100, 1000)}
            print(
                f"a step alone: {alone[100] * 1000:.2f} ms, DBOS {theirs_alone * 1000:.2f} ms; "
                f"1,000 steps cost {10 * alone[1000] / alone[100]:.1f}x what 100 do"
            )
            cuts = statistics.quantiles([_signal(harness) for _ in range(200)], n=100)
            print(f"signal to resumed: p50 {cuts[49] * 1000:.1f} ms, p99 {cuts[98] * 1000:.1f} ms")
            for count in (100, 1000):
                began = time.perf_counter()
                harness.client.submit("naps", args=[count, 0.001]).result(600)
                print(f"a loop of {count:,} waits: {time.perf_counter() - began:.1f} s")


def _start(harness):
    server = harness.server()
    worker = harness.start("broker_sched", "worker", _APP, "--concurrency", "256")
    harness.client.submit("loop", args=[20]).result(60)
    return server, worker


def _dbos(harness, *args):
    command = [sys.executable, "-m", "benchmarks.contenders.dbos_", *map(str, args)]
    return subprocess.Popen(command, cwd=harness.root, env=harness.env, stdout=subprocess.PIPE)


def _dbos_rate(harness, processes, threads):
    count, start_at = 600 // processes, time.time() + 6
    running = [_dbos(harness, "many", count, threads, start_at) for _ in range(processes)]
    began, ended = zip(*(json.loads(each.communicate()[0]) for each in running), strict=True)
    return count * processes / (max(ended) - min(began))


def _our_rate(harness, task):
    """From the first submit until every result is stored."""
    goal, began = harness.count("succeeded") + FUNCTIONS, time.time()
    harness.client.submit_many([{"task": task, "args": [10]}] * FUNCTIONS)
    until(lambda: harness.count("succeeded") == goal, pause=0.1)
    return FUNCTIONS / (time.time() - began)


def _median_of(harness, task, *args):
    return statistics.median(harness.client.submit(task, args=args).result(60) for _ in range(5))


def _signal(harness):
    job = harness.client.submit("listen")
    until(lambda: job.status().state == "waiting", pause=0.02)
    time.sleep(0.06)  # So that everything is idle again.
    job.signal("go", time.time())
    time.sleep(0.04)  # Or asking for the result would compete with what is measured.
    return job.result(60)


def sleepers(url):
    """One function really goes to sleep, and SQL then copies its rows."""
    with Postgres() as postgres, Harness(url, 0, database_url=postgres.new_database()) as harness:
        server, _ = _start(harness)
        job = harness.client.submit("naps", args=[1, 86_400])
        until(lambda: harness.query("SELECT count(*) FROM jobs WHERE due_at IS NOT NULL"))
        before = _load_of(server)
        _copy_rows(harness, job.id)
        assert harness.count("waiting") == SLEEPERS
        print(f"1 sleeping function: {before}\n{SLEEPERS:,}: {_load_of(server)}")
        median = statistics.median(_signal(harness) for _ in range(50))
        print(f"signal to resumed beside them: p50 {median * 1000:.1f} ms")


def _copy_rows(harness, job_id):
    journal = harness.query("SELECT seq FROM journals WHERE job_id = :id", id=job_id)
    with harness.engine.begin() as connection:
        for table, where, changes in (
            (schema.jobs, "id = :id", {"seq": "-n", "id": "'copy-' || n"}),
            (schema.journals, "job_id = :id", {"seq": "-n", "job_id": "'copy-' || n"}),
            (schema.journal_entries, "journal = :journal", {"journal": "-n"}),
        ):
            values = ", ".join(changes.get(name, f'"{name}"') for name in table.c.keys())  # noqa: SIM118
            names = ", ".join(f'"{column.name}"' for column in table.c)
            copy = f"""INSERT INTO {table.name} ({names}) SELECT {values}
                FROM {table.name}, generate_series(2, {SLEEPERS}) AS n WHERE {where}"""
            connection.execute(sa.text(copy), {"id": job_id, "journal": journal})
    with harness.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.execute(sa.text("VACUUM ANALYZE"))


def _load_of(server, seconds=40):
    process = psutil.Process(server.pid)
    process.cpu_percent()
    machine = psutil.cpu_percent(seconds) * psutil.cpu_count()
    return (
        f"the server peaks at {peak_megabytes(server.pid):.0f} MB, and uses "
        f"{process.cpu_percent():.1f}% of a core; the whole machine {machine:.1f}%"
    )
