"""What a tenant waits behind another's backlog, how busy the fleet stays, and what turns cost."""

import statistics
import time

import sqlalchemy as sa

from benchmarks import races
from benchmarks.harness import Harness, until
from tests.support.postgres import Postgres

BACKLOG, NO_OPS, SLOTS, KEYS = 100_000, 20_000, 8, 10_000
_JOB = {"task": "sleep", "args": [0.05]}


def run(url):
    with Postgres() as postgres:
        for store, settings in (
            ("SQLite", dict),
            ("PostgreSQL", lambda: {"database_url": postgres.new_database()}),
        ):
            print(store)
            for keys in (1, KEYS):
                _behind_a_backlog(url, keys, settings())
            rates = {keys: [] for keys in (0, 1, KEYS)}
            for _ in range(3):
                for keys, its_rates in rates.items():
                    its_rates.append(_drain(url, keys, settings()))
            plain = statistics.median(rates.pop(0))
            for keys, its_rates in rates.items():
                fair = statistics.median(its_rates)
                print(
                    f"  no-op drain, keys: {keys:,}: {fair:,.0f} jobs/s, "
                    f"{fair / plain:.2f}x of {plain:,.0f}"
                )


def _behind_a_backlog(url, keys, settings):
    with Harness(url, BACKLOG, **settings) as harness:
        _fill(harness, _JOB, keys)
        first = _start_worker(harness)
        time.sleep(1)
        # With many keys, those before a newcomer have not had their first turn either.
        urgency = {"priority": "high"} if keys > 1 else {}
        ids = []
        for number in range(50):
            ids.append(harness.client.submit(_JOB | urgency, fair_key=f"other {number % 5}").id)
            time.sleep(0.2)
        statuses = [harness.client.job(each).status() for each in ids]
        waits = [(each.started_at - each.submitted_at).total_seconds() for each in statuses]
        print(
            f"  keys with a backlog: {keys:,}: another's {'urgent ' * bool(urgency)}job waits "
            f"{statistics.median(waits):.2f} s, at worst {max(waits):.2f} s"
        )
        print(f"    the fleet is {_busy_as_workers_change(harness, first):.1%} busy", flush=True)


def _busy_as_workers_change(harness, first):
    """Every 3 s a worker comes or goes. Its slots count from its first heartbeat to its signal."""
    spans = []
    fleet = [(*first[:2], time.time())]
    for change in "++--+-+--":
        time.sleep(3)
        if change == "+":
            fleet.append(_start_worker(harness))
        elif fleet:
            process, name, since = fleet.pop(0)
            spans.append((name, since, time.time()))
            process.terminate()
    time.sleep(1)
    worked = 0
    with harness.engine.connect() as connection:
        for name, since, till in spans:
            query = sa.text("SELECT started_at, finished_at FROM jobs WHERE worker = :name")
            for began, ended in connection.execute(query, {"name": name}):
                worked += max(min(ended or till, till) - max(began, since), 0)
    return worked / (SLOTS * sum(till - since for _, since, till in spans))


def _start_worker(harness):
    def names():
        return {worker["name"] for worker in harness.client.request("workers.list")["workers"]}

    before = names()
    app = "benchmarks.contenders.ours:app"
    process = harness.start("broker_sched", "worker", app, "--concurrency", str(SLOTS))
    (name,) = until(lambda: names() - before, 60, pause=0.01)
    return process, name, time.time()


def _drain(url, keys, settings):
    with Harness(url, NO_OPS, **settings) as harness:
        if not keys:
            return races.drain(harness, races.OURS)["jobs/s"]
        _fill(harness, {"task": "noop"}, keys)
        harness.worker()
        began, _ = harness.stopwatch()
        return NO_OPS / (harness.until_recorded() - began)


def _fill(harness, job, keys):
    harness.server()
    harness.client.submit_many(job | {"fair_key": n % keys} for n in range(harness.jobs))
    until(lambda: harness.count("waiting") == harness.jobs - 1, pause=0.2)
