"""From the commit of a user's transaction to the start of its job, on an idle PostgreSQL."""

import queue
import statistics
import time

import psycopg

from benchmarks.harness import Harness
from broker_sched import App
from broker_sched.transactional.table import OutboxTable
from tests.support.postgres import Postgres

JOBS = 500


def run(url):
    with (
        Postgres() as postgres,
        Harness(url, JOBS, database_url=postgres.new_database()) as harness,
    ):
        shop = postgres.new_database()
        table = OutboxTable(shop)
        table.create()
        table.close()
        harness.server()
        harness.start("broker_sched", "outbox", "relay", shop)
        app = App(
            url=url, namespace=harness.namespace, database_url=f"sqlite:///{harness.folder}/x"
        )
        starts = queue.SimpleQueue()
        note_start = app.task(name="start")(lambda: starts.put(time.perf_counter()))

        with app.running(), psycopg.connect(shop) as connection:

            def in_transaction():
                app.submit_in(connection, note_start.prepare())
                began = time.perf_counter()
                connection.commit()
                return starts.get(timeout=60) - began

            def plain():
                began = time.perf_counter()
                note_start.submit()
                return starts.get(timeout=60) - began

            seconds = {in_transaction: [], plain: []}
            for _ in range(JOBS + 1):
                for way, taken in seconds.items():
                    taken.append(way())
                    time.sleep(0.02)  # So that everything is idle again.
    for title, taken in zip(
        ("commit to start", "plain submit to start"), seconds.values(), strict=True
    ):
        cuts = statistics.quantiles(taken[1:], n=100)
        print(f"{title:<24} p50 {cuts[49] * 1000:5.1f} ms   p99 {cuts[98] * 1000:5.1f} ms")
