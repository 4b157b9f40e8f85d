"""Every page and list on a store of a million jobs, and what browsing costs the tracker."""

import itertools
import os
import statistics
import threading
import time

import httpx
import sqlalchemy as sa

from benchmarks.harness import Rig, until
from broker_sched.model.times import spell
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
    with Rig(url, 0, **settings) as rig:
        server = rig.server()
        rig.worker()
        began = time.time()
        _fill(rig)
        server.terminate()
        server.wait()
        _multiply(rig, span := time.time() - began)
        rig.server()
        places = _places(spell(began), spell(began + span * _COPIES / 2))
        with httpx.Client(base_url=rig.http_url, timeout=60) as http:
            for place in places:  # A server that has just started has no counts yet.
                _fetch(http, place)
            times = {place: sorted(_fetch(http, place) for _ in range(5)) for place in places}
            middle = statistics.median(each[2] for each in times.values())
            print(
                f"{store}, {STORED:,} jobs, {len(places)} addresses: {middle:.0f} ms in the middle"
            )
            for place in sorted(places, key=lambda place: -times[place][-1])[:4]:
                print(f"  {times[place][2]:>5.0f} ms, at worst {times[place][-1]:>4.0f}: {place}")
            rates = [(_rate(rig), _rate_while_browsing(rig, http, places)) for _ in range(3)]
        alone, browsed = map(statistics.median, zip(*rates, strict=True))
        print(f"  publish to record, {alone:,.0f} jobs/s; {browsed / alone:.2f}x while browsing")


def _fill(rig):
    """Of each hundred jobs, two fail and two are scheduled."""
    rig.client.submit("nothing", id="first", key="rare").result(60)
    fan = {"task": "nothing", "for_each": list(range(_BATCH))}
    rig.client.submit_run({"name": "wide", "steps": {"fan": fan}}, id="wide").result(120)
    rig.client.request("schedules.put", {"name": "s", "every": 5, "job": {"task": "nothing"}})
    for _ in range(STORED // _COPIES // _BATCH):
        jobs = [{"task": "fail", "args": [n]} for n in range(_BATCH // 50)]
        jobs += [{"task": "noop", "delay": 86_400}] * (_BATCH // 50)
        jobs += [{"task": "nothing", "args": [n]} for n in range(_BATCH - len(jobs))]
        rig.client.submit_many(jobs)[-1].result(120)


def _multiply(rig, span):
    """Copies of those rows, each later than the last: far quicker than running them all."""
    made = {"id": "id || :suffix", "submitted_at": "submitted_at + :later"}
    names = schema.jobs.c.keys()[1:]
    copy = f"""INSERT INTO jobs ({", ".join(names)})
        SELECT {", ".join(made.get(name, name) for name in names)} FROM jobs
        WHERE seq <= :last AND key IS NULL AND run_id IS NULL AND schedule IS NULL ORDER BY seq"""
    last = rig.query("SELECT max(seq) FROM jobs")
    with rig.engine.begin() as store:
        for n in range(1, _COPIES):
            store.execute(sa.text(copy), {"suffix": f"-{n}", "later": n * span, "last": last})
        if store.dialect.name == "postgresql":  # As its autovacuum soon would.
            store.execute(sa.text("ANALYZE"))
    assert rig.query("SELECT count(*) FROM jobs") >= STORED


def _places(began, middle):
    filters = [
        *("", "state=succeeded", "state=failed", "state=scheduled", "state=expired"),
        *("task=fail", "task=nobody", "queue=default", "key=rare", "run_id=wide", "schedule=s"),
        *("task=nothing&state=failed", "error_type=KeyError", "reason=timeout", "cursor=1000"),
        *(f"until={middle}", f"since={began}&task=fail", f"until={began}"),
    ]
    lists = ["dead", "runs", "schedules", "workers", "queues"]
    return [
        *(f"{root}/jobs?{query}" for query in filters for root in ("", "/api/v1")),
        *(f"{root}/{name}" for name in lists for root in ("", "/api/v1")),
        *("/", "/?window=86400", "/jobs/show?id=first", "/runs/show?id=wide"),
        *("/schedules/show?name=s", "/api/v1/dead/groups", "/api/v1/stats", "/metrics"),
    ]


def _fetch(http, place):
    return http.get(place).raise_for_status().elapsed.total_seconds() * 1000


def _rate(rig):
    began = time.time()
    rig.client.submit_many([{"task": "nothing"}] * _BURST)[-1].result(120)
    until(lambda: not rig.count("queued"), pause=0.02)
    return _BURST / (time.time() - began)


def _rate_while_browsing(rig, http, places):
    """Ten requests a second: twenty operators with a live page each."""
    done = threading.Event()

    def browse():
        for place in itertools.cycle(places):
            if done.wait(max(0.1 - _fetch(http, place) / 1000, 0)):
                return

    (thread := threading.Thread(target=browse)).start()
    rate = _rate(rig)
    done.set()
    thread.join()
    return rate
