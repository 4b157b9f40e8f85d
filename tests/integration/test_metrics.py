import re
import sqlite3
import time
from datetime import timedelta

import httpx
import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from broker_sched import State
from broker_sched.protocol.events import Event
from broker_sched.server.metrics import MOST_TASKS
from tests.support.lab import ROOT, Lab, until
from tests.support.proxy import Proxy


class Site:
    """A server's HTTP side."""

    def __init__(self, lab, **settings):
        self.server = lab.start("server", http_port=0, **settings).says("the API are at")
        url = re.search(r"the API are at (\S+)", self.server.output)[1]
        self.get = lab.enter_context(httpx.Client(base_url=url, timeout=30)).get

    def families(self):
        answer = self.get("/metrics").raise_for_status()
        assert answer.headers["Content-Type"].startswith("text/plain")
        return list(text_string_to_metric_families(answer.text))

    def samples(self, name):
        wanted = f"broker_sched_{name}"
        return [s for family in self.families() for s in family.samples if s.name == wanted]

    def value(self, name, **labels):
        return next((s.value for s in self.samples(name) if s.labels == labels), None)

    def readiness(self):
        answer = self.get("/readyz")
        return answer.status_code, answer.json()["status"]


@pytest.fixture(scope="module")
def fleet(broker_url, tmp_path_factory):
    with Lab(broker_url, tmp_path_factory.mktemp("metrics")) as lab:
        lab.site = Site(lab)
        lab.worker("--queue", "default", "--queue", "other", "--concurrency", 1)
        until(lambda: lab.site.readiness() == (200, "ok"))
        yield lab


def ended(job_id, state=State.SUCCEEDED, at=None, took=1, queue="default", task="t", **more):
    at = at or time.time()
    return Event(job_id, state, queue, task, started_at=at - took, finished_at=at, **more)


def report(lab, events):
    """As a worker does."""
    lab.publish(msgspec.json.encode({"worker": "w", "events": events}), "", lab.names.events)


def test_outcomes_retries_and_times_by_task_and_in_stats(fleet):
    client, value = fleet.client, fleet.site.value
    empty = client.stats(queue="other")
    assert (empty.succeeded, empty.success_rate, empty.average_run_time) == (0, None, None)
    jobs = [
        client.submit("sleep", args=["a", 0.3], queue="other"),
        client.submit("fail", args=["b", 2], queue="other"),
        client.submit("fail", args=["c"], queue="other", max_retries=1),
        client.submit("sleep", args=["d"], queue="other", priority=1),
    ]
    first, *_, last = [fleet.ended(job) for job in jobs]
    client.submit("sleep", args=["e"], delay=600).cancel()

    def outcomes():
        return {
            tuple(s.labels.values()): s.value for s in fleet.site.samples("jobs_total") if s.value
        }

    until(lambda: len(outcomes()) == 4)
    assert outcomes() == {
        ("succeeded", "sleep"): 2,
        ("cancelled", "sleep"): 1,
        ("succeeded", "fail"): 1,
        ("failed", "fail"): 1,
    }
    assert [value("retries_total", task=task) for task in ("sleep", "fail")] == [0, 3]
    for name in ("run_seconds", "wait_seconds"):
        assert [value(f"{name}_count", task=task) for task in ("sleep", "fail")] == [2, 5]
    slept = [client.job(status["id"]).status() for status in (first, last)]
    ran = sum((s.finished_at - s.started_at).total_seconds() for s in slept)
    waited = sum((s.started_at - s.submitted_at).total_seconds() for s in slept)
    assert value("run_seconds_sum", task="sleep") == pytest.approx(ran, abs=0.01)
    assert value("wait_seconds_sum", task="sleep") == pytest.approx(waited, abs=0.01)

    stats = client.stats(window=timedelta(hours=1), queue="other")
    assert (stats.succeeded, stats.failed, stats.retried, stats.success_rate) == (3, 1, 3, 0.75)
    assert (stats.total, stats.counts["succeeded"], stats.counts["cancelled"]) == (5, 3, 1)
    for average, name in ((stats.average_run_time, "run"), (stats.average_wait_time, "wait")):
        total = sum(sample.value for sample in fleet.site.samples(f"{name}_seconds_sum"))
        assert average == pytest.approx(total / 7)
    assert client.stats(queue="default").succeeded == 0


def test_buckets_hold_what_is_at_most_their_bound(fleet):
    report(fleet, [ended(f"b{n}", at=1e9, took=n, task="buckets") for n in (1, 2, 9000)])
    until(lambda: fleet.site.value("run_seconds_count", task="buckets") == 3)
    bounds = ("0.25", "1.0", "2.5", "7200.0", "+Inf")
    counts = [fleet.site.value("run_seconds_bucket", task="buckets", le=le) for le in bounds]
    assert counts == [0, 1, 2, 2, 3]


def test_queue_depth_live_workers_and_lateness(fleet):
    client, value = fleet.client, fleet.site.value
    fleet.cli("setup", "--queue", "mail")
    client.submit_many([{"task": "noop", "queue": "mail"}] * 3)
    until(lambda: value("queue_depth", queue="mail") == 3)
    until(lambda: value("live_workers") == 1)
    assert [value("queue_workers", queue=queue) for queue in ("default", "mail")] == [1, 0]
    assert value("schedule_lateness_seconds_count") == 0
    client.request("schedules.put", {"name": "s", "cron": "* * * * * *", "job": {"task": "noop"}})
    until(lambda: value("schedule_lateness_seconds_count"))
    client.request("schedules.remove", {"name": "s"})
    assert 0 < value("schedule_lateness_seconds_sum") < 60


def test_the_manual_names_every_metric(fleet):
    manual = (ROOT / "docs/metrics.md").read_text()
    served = {f.name + "_total" * (f.type == "counter") for f in fleet.site.families()}
    assert set(re.findall(r"^\| `(broker_sched_\w+)`", manual, re.MULTILINE)) == served


def test_the_trackers_lag_shows_while_the_database_is_locked(fleet):
    database = sqlite3.connect(fleet.database, isolation_level=None, timeout=30)
    try:
        database.execute("BEGIN IMMEDIATE")
        report(fleet, [ended("late", at=time.time() - 100)])
        until(lambda: 100 <= fleet.site.value("tracker_lag_seconds") < 200)
    finally:
        database.close()
    until(lambda: fleet.site.value("tracker_lag_seconds") == 0)


def test_foreign_names_cannot_grow_the_labels(fleet):
    def tasks():
        return {sample.labels["task"] for sample in fleet.site.samples("retries_total")}

    before = tasks()
    for number in range(20):
        fleet.publish({"id": f"x{number}", "task": f"made.up{number}"}, f"nowhere{number}")
    until(lambda: fleet.site.value("jobs_total", task="(other)", outcome="failed") == 20)
    assert tasks() == before
    assert not any("nowhere" in s.labels["queue"] for s in fleet.site.samples("queue_depth"))

    odd = 'a"b\\c\n} é'
    names = [odd, *(f"task{number}" for number in range(MOST_TASKS + 50))]
    report(fleet, [ended(f"y{number}", task=name) for number, name in enumerate(names)])
    until(lambda: fleet.site.value("jobs_total", task="(other)", outcome="succeeded"))
    labelled = tasks()
    assert (len(labelled), odd in labelled) == (MOST_TASKS + 1, True)


def test_probes_and_counts_through_the_loss_of_the_broker(lab):
    proxy = lab.enter_context(Proxy(lab.url))
    site = Site(lab, url=proxy.url)
    until(lambda: site.readiness() == (200, "ok"))
    database = sqlite3.connect(lab.database, isolation_level=None, timeout=30)
    lab.callback(database.close)
    database.execute("BEGIN IMMEDIATE")
    report(lab, [ended("a", at=time.time() - 100)])
    until(lambda: site.value("tracker_lag_seconds"))

    proxy.is_down = True
    proxy.cut()
    until(lambda: site.readiness() == (503, "no broker"))
    assert (site.get("/healthz").status_code, site.value("live_workers")) == (200, None)
    database.rollback()  # The event is committed, and cannot be acknowledged.
    until(lambda: site.value("jobs_total", task="t", outcome="succeeded") == 1)

    report(lab, [ended("b", State.FAILED)])
    proxy.is_down = False
    until(lambda: site.value("jobs_total", task="t", outcome="failed") == 1)
    assert site.readiness() == (200, "ok")
    assert site.value("jobs_total", task="t", outcome="succeeded") == 1
    assert lab.client.stats().succeeded == 1


def test_probes_and_metrics_while_the_database_is_away(on_postgres, postgres):
    proxy = on_postgres.enter_context(Proxy(on_postgres.settings["database_url"]))
    proxy.is_down = True
    site = Site(on_postgres, database_url=proxy.url)
    assert site.readiness() == (503, "starting")
    assert (site.get("/healthz").status_code, site.value("retries_total", task="(other)")) == (
        200,
        0,
    )
    proxy.is_down = False
    until(lambda: site.readiness() == (200, "ok"))

    proxy.is_down = True
    proxy.cut()
    assert (site.readiness(), site.get("/healthz").status_code) == ((503, "no database"), 200)
    report(on_postgres, [ended("a", at=time.time() - 100)])
    until(lambda: site.value("tracker_lag_seconds") >= 100)
    proxy.is_down = False
    until(lambda: site.readiness() == (200, "ok"))
    until(lambda: site.value("jobs_total", task="t", outcome="succeeded") == 1)
