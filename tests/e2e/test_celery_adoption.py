"""What an adopted Celery project gains, and the way over and back with jobs in flight."""

import collections
import json
import signal
import sys

import pytest

from tests.support.celery_site import Site
from tests.support.lab import until
from tests.support.redis import redis_url

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


@pytest.fixture
def site(lab):
    with redis_url() as backend, Site(lab.url, lab.folder, lab.namespace, backend) as site:
        yield site


def fleet(site, *args):
    server, worker = site.our_server(), site.our_worker(*args)
    server.says("server is ready")
    return worker.says("is ready")


def only_job(site, celery_id, state):
    (job,) = until(lambda: site.jobs(celery_id, state=state))
    return site.client.request("jobs.get", {"id": job["id"]})


def test_jobs_have_records_dead_letters_and_waits_in_the_store(site):
    site.configure(beat_schedule={"count up!": {"task": "add", "schedule": 0.5, "args": [20, 22]}})
    worker = fleet(site)
    ids = site.python("""
        later = add.apply_async((1, 1), countdown=3600)
        member = add.s(1, 1).set(countdown=3600)
        whole = chord([member, add.s(2, 2)], echo.s())()
        hidden = echo.apply_async(["4242-4242"], argsrepr="('***',)")
        sent = [add.delay(2, 3), shop.login.delay("ann", password="hunter2"), hidden, later]
        [each.id for each in [*sent, shop.flaky.delay(1), whole.parent[0], whole]]
    """)
    added, login, hidden, later, flaky, member, whole = ids

    job = only_job(site, added, "succeeded")
    assert (job["task"], job["queue"], job["result"]) == ("add", site.queue, 5)
    assert job["job"]["args"] == [2, 3]
    dead = only_job(site, login, "failed")
    assert (dead["error"]["type"], dead["attempt"]) == ("PermissionError", 1)
    assert "hunter2" not in json.dumps(dead) + worker.output
    assert "4242-4242" not in json.dumps(only_job(site, hidden, "succeeded")["job"])
    assert "ConnectionError" in only_job(site, flaky, "skipped")["error"]["message"]
    assert only_job(site, flaky, "succeeded")["result"] == 1

    site.open_gate("login")
    assert site.client.request("dead.replay", {"meta": {"celery_id": login}}) == {"count": 1}
    assert only_job(site, login, "succeeded")["result"] == "welcome"
    assert site.python(f"app.AsyncResult({login!r}).get(30)") == "welcome"

    # A cancel of ours reaches Celery's callers, and a revocation of Celery's reaches the store.
    site.client.job(only_job(site, member, "scheduled")["id"]).cancel()
    assert site.python(f"value(app.AsyncResult({whole!r}))") == "raised ChordError"
    only_job(site, later, "scheduled")
    site.python(f"app.control.revoke({later!r})")
    only_job(site, later, "cancelled")

    tick = until(lambda: site.jobs(task="shop.beat", state="succeeded"))[0]
    assert only_job(site, site.client.job(tick["id"]).result(), "succeeded")["result"] == 42
    (schedule,) = site.client.request("schedules.list")["schedules"]
    assert schedule["name"].startswith("count_up_-")
    assert site.client.submit("add", args=[4, 5], task_defaults=True).result(30) == 9

    # A new worker learns from the old one what was revoked.
    site.python("app.control.revoke('not-sent-yet', reply=True, limit=1, timeout=30)")
    site.our_worker().says("is ready")
    worker.stop()
    site.python("add.apply_async((1, 1), task_id='not-sent-yet').id")
    assert only_job(site, "not-sent-yet", "skipped")["error"]["message"] == "it was revoked"


@pytest.mark.strict_priorities
def test_priorities_hold_over_a_backlog_and_a_pause_covers_celerys_queue(site):
    feeds = f"{site.name}.feeds"
    site.our_server().says("server is ready")
    site.client.request("queues.pause", {"name": feeds})
    worker = site.our_worker("--concurrency", "1", "--queue", feeds).says("is ready")
    worker.says(f"paused queues: {feeds}")
    site.python(f"""
        options = dict(queue={feeds!r})
        [shop.quiet.apply_async([p], priority=p, **options).id for p in [0, 3, 9, 6] * 10]
    """)
    until(lambda: site.depth(feeds) == 40)
    site.client.request("queues.resume", {"name": feeds})
    until(lambda: len(site.started()) == 40)
    assert site.started() == sorted(site.started(), reverse=True)


def test_side_by_side_with_celery_no_task_is_lost_when_our_worker_is_killed(site):
    site.configure(task_acks_late=True)
    first = fleet(site, "--concurrency", "2")
    held = site.python("[shop.gated.delay('held').id for _ in range(2)]")
    for celery_id in held:
        only_job(site, celery_id, "running")
    site.python("[shop.quiet.apply_async([n], countdown=n % 2).id for n in range(300)]")
    first.stop(signal.SIGKILL)
    second = site.our_worker("--concurrency", "4").says("is ready")
    until(lambda: site.started().count("held") == 4)
    site.celery_worker(concurrency=2).says(" ready.")
    site.python("[shop.quiet.delay(n).id for n in range(300, 600)]")
    site.open_gate("held")

    until(lambda: set(range(600)) <= set(site.started()))
    for celery_id in held:  # A redelivery keeps the job's id, and so its one record.
        assert only_job(site, celery_id, "succeeded")["result"] == "held"
        assert len(site.jobs(celery_id)) == 1
    ours = {second.popen.pid, *second.descendants()}

    def ran_on_ours():
        return [e["pid"] in ours for e in site.ledger() if e["label"] != "held"]

    assert set(ran_on_ours()) == {True, False}
    until(lambda: len(site.jobs(task="quiet", state="succeeded")) == sum(ran_on_ours()))


def test_going_back_by_the_manuals_steps_with_jobs_in_flight(site):
    site.configure(beat_schedule={"hourly": {"task": "add", "schedule": 3600, "args": [1, 1]}})
    server = site.our_server().says("server is ready")
    worker = site.our_worker("--concurrency", "1", "--grace", "0").says("is ready")
    ids = site.python("""
        later = chain(shop.now.si().set(countdown=3600), echo.s())()
        pickled = shop.types.apply_async([1], serializer="pickle", countdown=3600)
        limited = [shop.rare.delay(x) for x in range(3)]
        [each.id for each in [later.parent, pickled, *limited]]
    """)
    until(lambda: [len(site.jobs(state=state)) for state in ("scheduled", "waiting")] == [2, 2])
    ids += site.python("[shop.gated.delay('open').id for _ in range(20)]")
    until(site.started)
    give_back = "-m", "broker_sched_celery", "give-back", "celery_adopted:app"
    refused = site.spawn(*give_back)
    assert refused.popen.wait(60) == 1
    assert "is still running: stop it first" in refused.output

    site.configure(worker_disable_rate_limits=True)
    site.celery_worker(concurrency=2).says(" ready.")
    site.configure(beat_schedule={"hourly": {"task": "add", "schedule": 3600, "args": [1, 1]}})
    assert worker.stop() == 0
    site.open_gate("open")
    done = site.spawn(*give_back)
    assert done.popen.wait(120) == 0, done.output
    assert "Jobs given back to Celery: 5" in done.output  # With the one that was running.
    assert site.client.request("schedules.list")["schedules"] == []
    assert server.stop() == 0

    results = site.python(f"[app.AsyncResult(each).get(60) for each in {ids[2:]!r}]")
    assert results == [0, 1, 2, *["open"] * 20]
    (held,) = site.python("list(app.control.inspect(timeout=30, limit=1).scheduled().values())")
    assert sorted(entry["request"]["id"] for entry in held) == sorted(ids[:2])
    assert collections.Counter(site.started()) == {"open": 21}


def test_a_countdown_arrives_through_celerys_delay_queues(site):
    """An app with a quorum queue sends it that way. They stay, since all Celery apps share them."""
    site.variables["SHOP_QUEUE_TYPE"] = "quorum"
    site.our_worker().says("is ready")
    sent = f"add.apply_async((1, 2), queue='{site.name}.feeds', countdown=1)"
    assert site.python(f"{sent}.get(30)") == 3


def test_a_canvas_is_one_trace(site):
    site.variables |= {"OTEL_TRACES_EXPORTER": "console"}
    fleet(site)
    ids = site.python(f"""
        headers = dict(traceparent="00-{TRACE}-00f067aa0ba902b7-01")
        last = chain(add.s(1, 1).set(headers=headers), shop.flaky.s().set(countdown=0.1))()
        [last.parent.id, last.id]
    """)
    traces = [only_job(site, celery_id, "succeeded")["trace_id"] for celery_id in ids]
    assert traces == [TRACE, TRACE]


USERS_TESTS = """
from celery_adopted import app
from celery_shop import app as celery

from broker_sched import Client, Job
from broker_sched.testing import run_job

celery.conf.beat_schedule = {"sum": {"task": "add", "schedule": 3600, "args": [1, 1]}}


def test_with_no_worker():
    assert run_job(app, Job("add", args=[2, 3])) == 5


def test_with_a_worker(sched_start):
    sched_start(app)
    with Client() as client:
        assert client.submit("add", args=[2, 3], task_defaults=True).result(30) == 5
        (tick,) = client.request("schedules.trigger", {"name": "sum"})["ids"]
        assert client.request("jobs.get", {"id": tick, "wait": 30})["state"] == "skipped"
"""


def test_the_test_kit_runs_celery_tasks_and_leaves_real_messages_alone(site):
    site.python("add.delay(1, 2).id")
    (site.folder / "test_shop.py").write_text(USERS_TESTS)
    done = site.run(sys.executable, "-m", "pytest", "-p", "no:django", "test_shop.py")
    assert "2 passed" in done.stdout, done.stdout
    assert site.depth(site.queue) == 1
