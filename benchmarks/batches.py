"""Inserts into a PostgreSQL that is 5 ms away, on one slot: a job at a time, and in batches."""

import time

import psycopg

from benchmarks.harness import Harness
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy

JOBS = {"single": 2000, "batched": 20_000}
_ROUND_TRIP = 0.005


def run(url):
    rates = {}
    with Postgres() as postgres:
        for task, jobs in JOBS.items():
            rates[task] = _measure(url, postgres.new_database(), task, jobs)
            print(f"{task:<10}{rates[task]:>8,.0f} jobs/s", flush=True)
    print(f"batched / single: {rates['batched'] / rates['single']:.1f}x")


def _measure(url, shop, task, jobs):
    with (
        psycopg.connect(shop, autocommit=True) as direct,
        Proxy(shop) as far,
        Harness(url, jobs) as harness,
    ):
        direct.execute("CREATE TABLE events (number int)")
        far.rewrite = lambda data: time.sleep(_ROUND_TRIP / 2) or data
        harness.env["BENCH_SHOP"] = far.url
        harness.server()
        harness.submit(task, args=[1])
        harness.start(
            "broker_sched", "worker", "benchmarks.contenders.inserting:app", "--concurrency", "1"
        )
        began, _ = harness.stopwatch()
        rate = jobs / (harness.until_recorded() - began)
        assert direct.execute("SELECT count(*) FROM events").fetchone() == (jobs,)
    return rate
