"""Every page and list on a store of a million jobs, and what browsing costs the tracker."""

import itertools
import os
import statistics
import threading
import time

import httpx
import sqlalchemy as sa

from benchmarks.harness import Harness, until
from broker_sched.model.times import iso_time
from broker_sched.store import schema
from tests.support.postgres import Postgres

STORED = int(os.environ.get("STORED", 1_000_000))
_COPIES = 20
_BATCH = 10_000
_BURST = 20_000


def run(url):
    _browse("SQLite", url)
    with Postgres() as postgres:
        _browse("PostgreSQL", url, database_url=postgres.new_database())


def _browse(store, url, **settings):
    with Harness(url, 0, **settings) as harness:
        server = harness.server()
        harness.worker()
        began = time.time()
        _fill(harness)
        server.terminate()
        server.wait()
        span = time.time() - began
        _multiply(harness, span)
        harness.server()
        paths = _paths(iso_time(began), iso_time(began + span * _COPIES / 2))
        with httpx.Client(base_url=harness.http_url, timeout=60) as http:
            for path in paths:  # A server that has just started has no counts yet.
                _fetch(http, path)
            times = {path: sorted(_fetch(http, path) for _ in range(5)) for path in paths}
            median = statistics.median(each[2] for each in times.values())
            print(
                f"{store}, {STORED:,} jobs, {len(paths)} addresses: {median:.0f} ms in the middle"
            )
            for path in sorted(paths, key=lambda path: -times[path][-1])[:6]:
                print(f"  {times[path][2]:>5.0f} ms, at worst {times[path][-1]:>4.0f}: {path}")
            rates = [(_rate(harness), _rate_while_browsing(harness, http, paths)) for _ in range(3)]
        alone, browsed = map(statistics.median, zip(*rates, strict=True))
        print(f"  publish to record, {alone:,.0f} jobs/s; {browsed / alone:.2f}x while browsing")


def _fill(harness):
    """Of each hundred jobs, two fail and two are scheduled."""
    harness.client.submit("nothing", id="first", key="rare").result(60)
    fan = {"task": "nothing", "for_each": list(range(_BATCH))}
    harness.client.submit_run({"name": "wide", "steps": {"fan": fan}}, id="wide").result(120)
    lanes = {
        f"s{n}": {"task": "nothing", "after": [f"s{n - 1}"] * bool(n % 10)} for n in range(_BATCH)
    }
    harness.client.submit_run({"name": "lanes", "steps": lanes}, id="lanes").result(120)
    harness.client.request("schedules.put", {"name": "s", "every": 5, "job": {"task": "nothing"}})
    for _ in range(STORED // _COPIES // _BATCH):
        jobs = [{"task": "fail", "args": [n]} for n in range(_BATCH // 50)]
        jobs += [
            {"task": "noop", "delay": 86_400, "fair_key": f"t{n}"} for n in range(_BATCH // 50)
        ]
        jobs += [{"task": "nothing", "args": [n]} for n in range(_BATCH - len(jobs))]
        harness.client.submit_many(jobs)[-1].result(120)


def _multiply(harness, span):
    """Copies the stored jobs, each copy later than the last: far quicker than running them all."""
    made = {"id": "id || :suffix", "submitted_at": "submitted_at + :later"}
    names = schema.jobs.c.keys()[1:]
    copy = f"""INSERT INTO jobs ({", ".join(names)})
        SELECT {", ".join(made.get(name, name) for name in names)} FROM jobs
        WHERE seq <= :last AND key IS NULL AND run_id IS NULL AND schedule IS NULL ORDER BY seq"""
    last = harness.query("SELECT max(seq) FROM jobs")
    with harness.engine.begin() as store:
        for n in range(1, _COPIES):
            store.execute(sa.text(copy), {"suffix": f"-{n}", "later": n * span, "last": last})
        if store.dialect.name == "postgresql":  # As its autovacuum soon would.
            store.execute(sa.text("ANALYZE"))
    assert harness.query("SELECT count(*) FROM jobs") >= STORED


def _paths(began, halfway):
    filters = [
        "",
        "state=succeeded",
        "state=failed",
        "state=scheduled",
        "state=expired",
        "task=fail",
        "task=nobody",
        "queue=default",
        "key=rare",
        "run_id=wide",
        "schedule=s",
        "task=nothing&state=failed",
        "error_type=KeyError",
        "reason=timeout",
        "worker=nobody",
        "fair_key=t7",
        "cursor=1000",
        f"until={halfway}",
        f"since={began}&task=fail",
        f"until={began}",
    ]
    lists = ["dead", "runs", "schedules", "workers", "queues", "tasks", "limits", "audit"]
    return [
        *(f"{root}/jobs?{query}" for query in filters for root in ("", "/api/v1")),
        *(f"{root}/{name}" for name in lists for root in ("", "/api/v1")),
        "/",
        "/?window=86400",
        "/jobs/show?id=first",
        "/runs/show?id=wide",
        "/runs/show?id=lanes",
        "/tasks/show?name=nothing",
        "/tasks/show?name=nothing&window=604800",
        "/tenants",
        "/repairs",
        "/submit?like=first",
        "/confirm/dead.replay?task=fail&ticket=t",
        "/schedules/show?name=s",
        "/api/v1/dead/groups",
        "/api/v1/stats",
        "/metrics",
    ]


def _fetch(http, path):
    return http.get(path).raise_for_status().elapsed.total_seconds() * 1000


def _rate(harness):
    began = time.time()
    harness.client.submit_many([{"task": "nothing"}] * _BURST)[-1].result(120)
    until(lambda: not harness.count("queued"), pause=0.02)
    return _BURST / (time.time() - began)


def _rate_while_browsing(harness, http, paths):
    """Ten requests a second: twenty operators with a live page each."""
    done = threading.Event()

    def browse():
        for path in itertools.cycle(paths):
            if done.wait(max(0.1 - _fetch(http, path) / 1000, 0)):
                return

    thread = threading.Thread(target=browse)
    thread.start()
    rate = _rate(harness)
    done.set()
    thread.join()
    return rate
