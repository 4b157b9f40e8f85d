"""URLs, durations, zones and names as people write them."""

import io
import json

import pika
import pytest
import yarl

from broker_sched import App, ConfigError, InvalidJob, Workflow
from broker_sched.cli import files
from broker_sched.model import workflow
from broker_sched.model.job import read_job
from broker_sched.model.times import read_duration, read_time_or_age
from broker_sched.model.zones import read_zone
from broker_sched.settings import load_settings


@pytest.mark.parametrize(
    ("url", "wanted"),
    [
        ("amqp://u:p@host:5672//", "u p host /"),
        ("pyamqp://guest@localhost//", "guest guest localhost /"),
        ("AMQP://u:p@HOST", "u p host /"),
        ("amqp://", "guest guest localhost /"),
        ("amqp://u:p@host/%2f", "u p host /"),
        ('"amqps://u:p@host/shop"\r\n', "u p host shop"),
        ("amqp://u:p@host/shop/", "u p host shop"),
        ("amqp://u:p@host//shop", "u p host /shop"),
        ("amqp://u:p@host/shop/eu?heartbeat=5", "u p host shop/eu"),
        ("amqp://u%40x:p@s+s:%25@[::1]:1/", "u@x p@s+s:% ::1 /"),
    ],
)
def test_both_amqp_libraries_read_a_url_as_celery_does(url, wanted):
    (clean,) = load_settings(url=url).urls()
    ours, aio = pika.URLParameters(clean), yarl.URL(clean)
    login = ours.credentials
    assert f"{login.username} {login.password} {ours.host} {ours.virtual_host}" == wanted
    assert f"{aio.user} {aio.password} {aio.host} {aio.path[1:]}" == wanted


def test_several_urls_may_have_semicolons_between_them():
    urls = load_settings(url="pyamqp://u:a;b@one//; amqp://u:p@two,amqps://u:p@three").urls()
    assert [yarl.URL(url).host for url in urls] == ["one", "two", "three"]
    with pytest.raises(ConfigError, match="expected amqp://"):
        load_settings(url="redis://localhost:6379/0")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [(" 90 ", 90), ("500ms", 0.5), ("5 Minutes", 300), ("1h30m", 5400), ("1w 1.5d", 734_400)],
)
def test_durations(text, seconds):
    assert read_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "m", "5 months", "1h30", "-5s", "1,5h", "5mm"])
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match="a duration is"):
        read_duration(text)


@pytest.mark.parametrize("text", ["yesterday", "last week", "5 months", "noon"])
def test_what_is_neither_a_time_nor_an_age_is_told_both_forms(text):
    with pytest.raises(ValueError, match=r"since must be ISO 8601.*or give an age"):
        read_time_or_age(text, "since")


def test_a_workflow_file_takes_durations_as_the_settings_do():
    text = b"""
        name: w
        steps:
          a: {task: t, timeout: "30", kwargs: {timeout: 5m}}
          b: {task: t, timeout: 5m, delay: 1h}
    """
    steps = workflow.read_workflow(files.as_json(io.BytesIO(text))).steps
    assert (steps["a"].timeout, steps["b"].timeout, steps["b"].delay) == (30, 300, 3600)
    assert steps["a"].kwargs == {"timeout": "5m"}
    with pytest.raises(InvalidJob, match="a number of seconds"):
        read_job(b'{"task": "t", "timeout": "5m"}', 1000)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("GMT+2", "write Etc/GMT-2 for UTC+2"),
        ("UTC-08:00", "write Etc/GMT+8 for UTC-8"),
        ("+05:30", "; name a city, like Europe/Berlin or America/Los_Angeles"),
        ("PST", "; name a city"),
        ("IST", "; name a city"),
        ("Austria", "; name a city"),
        ("Asia/Berlin", "did you mean 'Europe/Berlin'"),
        ("america/new-york", "did you mean 'America/New_York'"),
    ],
)
def test_no_advice_on_a_zone_misleads(name, advice):
    with pytest.raises(ValueError, match="unknown timezone") as error:
        read_zone(name)
    assert advice in str(error.value)


def flow_with_a_name_of(length, **fields):
    steps = {"s" * length: {"task": "t"} | fields.pop("step", {})}
    return {"name": "w", "steps": steps} | fields


@pytest.mark.parametrize(
    ("longest", "fields"),
    [(218, {}), (253, {"id": "r"}), (246, {"id": "r", "step": {"for_each": [1]}})],
)
def test_a_steps_name_may_be_as_long_as_its_jobs_id_allows(longest, fields):
    def check(length):
        data = json.dumps(flow_with_a_name_of(length, **fields)).encode()
        return workflow.check(workflow.read_workflow(data))

    assert check(longest).levels == {"s" * longest: 1}
    with pytest.raises(InvalidJob, match=f"1 to {longest} characters"):
        check(longest + 1)


def test_a_schedules_name_takes_room_from_its_steps():
    flow = Workflow("w")
    flow.step("s" * 200, "t")
    App().schedule("short", flow, every=5)
    with pytest.raises(ConfigError, match="so that RUN/STEP fits an id"):
        App().schedule("n" * 70, flow, every=5)
