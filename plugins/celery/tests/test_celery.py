"""What needs no broker. `tests/e2e/test_celery_*.py` run real workers, Celery's own too."""

import json
import os
import pickle
import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import broker_sched_celery
import dateutil.tz
import pytest
from broker_sched_celery import adopt, beat, limits
from broker_sched_celery.arguments import HIDDEN
from broker_sched_celery.broker import broker_url
from broker_sched_celery.control import cancel_in_the_store
from broker_sched_celery.endings import Endings, _asks_for_requeue
from broker_sched_celery.envelope import CELERY_ID, Envelope
from broker_sched_celery.listing import jobs_in
from broker_sched_celery.names import our_name
from broker_sched_celery.node import Node, confirm_publishes
from broker_sched_celery.reading import Reader
from celery import Celery
from celery.exceptions import InvalidTaskError, WorkerLostError
from celery.schedules import crontab
from hypothesis import given, settings
from hypothesis import strategies as st
from kombu.exceptions import ContentDisallowed
from kombu.utils import json as kombu_json

from broker_sched import App, ConfigError, InvalidJob, Job
from broker_sched.hooks import ForeignMessage, mask
from broker_sched.model.cron import next_fire
from broker_sched.store.queries import search
from tests.support.lab import until

SEEDED = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def new_celery(**conf):
    celery = Celery("shop", set_as_current=False, fixups=[])
    celery.conf.update(conf)
    return celery


def message(args=(), kwargs=None, *, headers=(), properties=(), body=None, **options):
    built = new_celery().amqp.as_task_v2("the-id", "send", args, kwargs, **options)
    return ForeignMessage(
        exchange="",
        routing_key="celery",
        is_redelivered=False,
        properties={"content_type": "application/json", "content_encoding": "utf-8"}
        | dict(properties),
        headers=built.headers | dict(headers),
        body=body or kombu_json.dumps(built.body).encode(),
    )


def read(given_message, max_priority=None, celery=None):
    return Reader(celery or new_celery(), "celery", max_priority).read(given_message)


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.uuids(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


@SEEDED
@given(st.lists(values, max_size=3), st.dictionaries(st.text(), values, max_size=3))
def test_a_message_comes_out_of_its_job_as_it_went_in(args, kwargs):
    sent = message(args, kwargs, headers={"when": datetime(2020, 1, 2, tzinfo=UTC), "raw": b"\xff"})
    job = json.loads(json.dumps(read(sent).to_dict()))
    envelope = Envelope.from_meta(job["meta"])
    rebuilt = envelope.message(new_celery(), job.get("args", []), job.get("kwargs", {}))
    assert rebuilt.payload[:2] == [args, kwargs]
    assert rebuilt.headers == sent.headers


def test_a_status_shows_arguments_unless_they_are_secret_or_their_sender_hid_them():
    def shown(*args, **options):
        return json.dumps(mask(read(message(*args, **options)).to_dict()))

    at = datetime(2020, 1, 2, tzinfo=UTC)
    order = {"card": "4242", "at": at, "note": "it's\n é", "items": [{"n": 3}]}
    assert "4242" in shown([order])
    assert "4242" in shown([], order)
    assert "4242" in shown([order, list(range(5000))])
    assert "4242" in shown([order], headers={"argsrepr": None})
    assert "4242" not in shown([order], argsrepr="(<order>,)")
    assert "4242" not in shown([], order, kwargsrepr=repr(order | {"card": "***"}))
    assert "hunter2" not in shown([], {"password": "hunter2"})
    assert "hunter2" not in shown([], chain=[{"kwargs": {"password": "hunter2"}}])


@pytest.mark.parametrize(
    "secret", ["пароль", "!?", "den", 12, 0.5, Decimal(7), {"42": True}, {"a": {"b": {"c": "42"}}}]
)
@pytest.mark.parametrize("beside", ["", "long " * 300])
def test_an_argsrepr_hides_any_kind_of_value(secret, beside):
    argsrepr = f"({beside!r}, <hidden 123>, 'a', 'b')"
    assert read(message([beside, secret], argsrepr=argsrepr)).kwargs == HIDDEN
    assert read(message([secret, beside])).kwargs == {}


def test_each_message_has_its_own_job_id_which_a_redelivery_keeps():
    others = [message([2]), message([1], retries=1), message([1], replaced_task_nesting=1)]
    ids = [read(each).id for each in [message([1]), *others]]
    assert len(set(ids)) == 4
    assert all(each.startswith("the-id.") for each in ids)
    assert read(message([1], headers={"x-delivery-count": 1})).id == ids[0]


def test_pickle_is_read_only_if_the_app_accepts_it():
    body = pickle.dumps(([{1}], {}, {}))
    binary = {"content_type": "application/x-python-serialize", "content_encoding": "binary"}
    envelope = Envelope.from_meta(read(message(body=body, properties=binary)).meta)
    with pytest.raises(ContentDisallowed):
        envelope.message(new_celery(), [], {}).decode()
    assert envelope.message(new_celery(accept_content=["pickle"]), [], {}).payload[0] == [{1}]


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({"id": None}, "needs a task and an id"),
        ({"task": 7}, "needs a task and an id"),
        ({"eta": "tomorrow"}, "its eta is no ISO 8601 time"),
        ({"timelimit": "long"}, "its time limits are no two numbers"),
    ],
)
def test_a_malformed_message_is_refused_with_its_cause(headers, cause):
    with pytest.raises(InvalidJob, match=cause):
        read(message(headers=headers))


@pytest.mark.parametrize("setting", ["task_reject_on_worker_lost", "task_retry_on_worker_lost"])
@pytest.mark.parametrize(
    ("reason", "kind"), [("too_large", InvalidTaskError), ("crashed", WorkerLostError)]
)
def test_the_caller_learns_of_a_dead_letter_that_never_started(setting, reason, kind):
    conf = {"broker_url": "memory://", "result_backend": "cache+memory://", setting: True}
    celery = new_celery(task_acks_late=True, **conf)
    celery.task(name="send", shared=False)(new_celery)
    celery.backend.forget("the-id")
    job = read(message([1]))
    event = SimpleNamespace(
        id=job.id, task="send", meta=job.meta, reason=reason, started_at=None, error=None
    )
    Endings(Node(celery), None).on_dead_letter(event)
    meta = celery.backend.get_task_meta("the-id")
    assert (meta["status"], type(meta["result"])) == ("FAILURE", kind)


def test_a_lost_process_spends_a_retry_before_it_asks_for_a_requeue():
    task = SimpleNamespace(acks_late=True, reject_on_worker_lost=True, retry_on_worker_lost=False)
    assert _asks_for_requeue(task, "Crashed")
    task.retry_on_worker_lost = True
    assert not _asks_for_requeue(task, "Crashed")


def test_priorities_keep_their_order_and_celerys_default_is_ours():
    def priorities(given_ones, highest):
        return [read(message(properties={"priority": p}), highest).priority for p in given_ones]

    assert priorities([None, 0, 1, 5, 10, 200], 10) == [4, 4, 5, 7, 10, 10]
    assert priorities([0, 1, 2, 3], 3) == [4, 6, 8, 10]


def test_an_eta_with_no_zone_is_in_utc_as_celery_reads_it():
    job = read(message(eta="2099-01-01T00:00:00"), celery=new_celery(timezone="Asia/Tokyo"))
    assert job.run_at == "2099-01-01T09:00:00+09:00"


@pytest.mark.parametrize(
    ("given_rate", "ours"),
    [("10/s", "10/1s"), ("100/m", "1/0.6s"), ("2/h", "1/1800s"), (2.5, "2/0.8s"), (None, None)],
)
def test_a_rate_limit_keeps_its_rate(given_rate, ours):
    celery = new_celery()
    limit = limits.rate_limit(celery, celery.task(name="t", rate_limit=given_rate)(new_celery))
    assert (limit and limit.rate) == ours


@pytest.mark.parametrize(
    ("conf", "url"),
    [
        ({}, "amqp://guest:guest@localhost:5672/%2F"),
        ({"broker_url": "pyamqp://u:p%40ss@mq//"}, "amqp://u:p%40ss@mq:5672/%2F"),
        ({"broker_url": "amqps://u:p@[::1]/shop"}, "amqps://u:p@[::1]:5671/shop"),
        (
            {"broker_url": ["amqp://u:p@a:1/v", "amqp://u:p@b:2/v"]},
            "amqp://u:p@a:1/v,amqp://u:p@b:2/v",
        ),
        (
            {"broker_url": "amqp://u:p@mq:5671/v", "broker_use_ssl": {"ca_certs": "ca.pem"}},
            "amqps://u:p@mq:5671/v?cacertfile=ca.pem",
        ),
        ({"broker_url": "redis://cache/0"}, None),
    ],
)
def test_the_broker_is_celerys_own(conf, url):
    assert broker_url(new_celery(**conf)) == url


def test_publishes_are_confirmed_despite_a_namespace_and_an_earlier_pool():
    celery = Celery("shop", set_as_current=False, fixups=[], namespace="CELERY")
    celery.conf.update(CELERY_BROKER_TRANSPORT_OPTIONS={"max_retries": 3})
    assert celery.producer_pool.connections.connection.transport_options == {"max_retries": 3}
    confirm_publishes(celery)
    options = celery.producer_pool.connections.connection.transport_options
    assert options == {"max_retries": 3, "confirm_publish": True}


def test_names_that_do_not_fit_stay_apart():
    assert our_name("mail.high") == "mail.high"
    names = [our_name(name) for name in ("a b", "a/b", "a_b", "", "x" * 99, "x" * 98, ".é")]
    assert len(set(names)) == 7
    assert all(our_name(name) == name for name in names)


def field(low, high):
    return st.just("*") | st.sets(st.integers(low, high), min_size=1, max_size=9)


@SEEDED
@given(field(0, 59), field(4, 23), field(0, 6), field(1, 28), field(1, 12))
def test_a_crontab_keeps_its_times(minute, hour, day_of_week, day_of_month, month):
    now = datetime(2027, 1, 10, 12, 30, 20, tzinfo=ZoneInfo("Asia/Kolkata"))
    celery = new_celery(timezone="Asia/Kolkata")
    theirs = crontab(minute, hour, day_of_week, day_of_month, month, app=celery, nowfun=lambda: now)
    timing = beat.timing(theirs)
    for _ in range(5):
        after = int(now.timestamp())
        ours = next_fire(timing["cron"], timing["timezone"], after, timing.get("dialect"))
        now += theirs.remaining_estimate(now)
        assert ours == now.timestamp()
        now += timedelta(seconds=1)


class NamedLikePytz(tzinfo):
    zone = "Asia/Tokyo"


@pytest.mark.parametrize(
    ("zone", "name"),
    [
        (ZoneInfo("Asia/Tokyo"), "Asia/Tokyo"),
        (NamedLikePytz(), "Asia/Tokyo"),
        (dateutil.tz.tzutc(), "UTC"),
        (dateutil.tz.gettz("Asia/Tokyo"), None),
        (timezone(timedelta(hours=9)), None),
    ],
)
def test_a_crontab_keeps_its_zone_or_is_not_taken(zone, name):
    timing = beat.timing(crontab(0, 9, app=new_celery(timezone=zone)))
    assert (timing and timing["timezone"]) == name


def test_a_revocation_finds_its_job_behind_many_newer_ones(sched_start, monkeypatch):
    monkeypatch.setattr(search, "MOST_SCANNED", 2)
    app = sched_start(App("shop"))
    jobs = [app.submit(Job("send", delay=3600, meta={CELERY_ID: f"c{n}"})) for n in range(9)]
    client = app._client()
    until(lambda: len(list(jobs_in(client, ["scheduled"]))) == 9)
    cancel_in_the_store(client, ["c0"])
    assert [job["id"] for job in jobs_in(client, ["cancelled"])] == [jobs[0].id]


def test_adopt_names_what_it_cannot_take():
    with pytest.raises(ConfigError, match="adopt takes a Celery app, not a str"):
        adopt("shop.celery")
    with pytest.raises(ConfigError, match='executor is "thread" or "process"'):
        adopt(new_celery(), executor="gevent")
    app = adopt(new_celery(broker_url="memory://"))  # A web process or a test imports this too.
    with pytest.raises(ConfigError, match="works only on RabbitMQ"), app.running():
        pass


PROJECT = """
from celery import Celery, bootsteps, signals
from celery.schedules import crontab, schedule
from kombu import Queue

app = Celery("shop", broker="amqp://ann:hunter2@mq/shop", include=["shop.tasks"])
app.conf.update(
    CELERYD_CONCURRENCY=3,
    CELERY_SEND_EVENTS=True,
    CELERY_RESULT_SERIALIZER="pickle",
    CELERY_QUEUES=[Queue("celery"), Queue("fleeting", auto_delete=True)],
    CELERY_ROUTES={"video.*": {"queue": "gpu"}},
    CELERYBEAT_SCHEDULE={
        "first monday": {"task": "x", "schedule": crontab(0, 7, "mon", "1-7")},
        "custom": {"task": "x", "schedule": type("Sunny", (schedule,), {})(5)},
    },
)
app.steps["worker"].add(type("Liveness", (bootsteps.StartStopStep,), {}))
signals.heartbeat_sent.connect(lambda **_: None, weak=False)
"""
TASKS = """
from celery import shared_task

@shared_task(rate_limit="10/m")
def mail(): ...

@shared_task
def plain(): ...
"""


def test_check_reports_on_everything_and_shows_no_secret(tmp_path):
    (tmp_path / "shop").mkdir()
    for name, text in {"__init__": "", "celery": PROJECT, "tasks": TASKS}.items():
        (tmp_path / f"shop/{name}.py").write_text(text)
    done = subprocess.run(
        [sys.executable, "-m", "broker_sched_celery", "check", "shop", "--json"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(broker_sched_celery.__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "hunter2" in done.stdout + done.stderr) == (1, False)
    verdicts = {each["subject"]: each["verdict"] for each in json.loads(done.stdout)}
    expected = {
        "carries over": "setting result_serializer, queue celery, queue gpu, "
        "task shop.tasks.plain, schedule first monday",
        "differs": "crashes, threads, setting worker_concurrency, task shop.tasks.mail",
        "not supported": "setting worker_send_task_events, queue fleeting, bootstep Liveness, "
        "signal heartbeat_sent, schedule custom",
    }
    for verdict, subjects in expected.items():
        assert {verdicts.get(subject) for subject in subjects.split(", ")} == {verdict}, verdicts
