import itertools
import json
import zoneinfo
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner
from cronsim import CronSim
from hypothesis import given, settings
from hypothesis import strategies as st

from broker_sched.cli.main import main
from broker_sched.model.cron import next_fire

NOON = "2027-01-01T12:00Z"
NEW_YORK = "America/New_York"


def preview(expression, zone, after, count=2):
    args = ["schedules", "preview", expression, "--tz", zone, "--after", after, "-n", count]
    return CliRunner().invoke(main, [*map(str, args), "--json"])


@pytest.mark.parametrize(
    ("expression", "zone", "after", "wanted"),
    [
        ("0 9 * * MON", "UTC", NOON, "01-04T09:00 01-11T09:00"),
        (" 0  9 * * mon\r\n", "utc", NOON, "01-04T09:00 01-11T09:00"),
        ("0 9 * * 7", "UTC", NOON, "01-03T09:00 01-10T09:00"),
        ("0 9 * * 5-7", "UTC", NOON, "01-02T09:00 01-03T09:00 01-08T09:00"),
        ("@daily", "Europe/Berlin", NOON, "01-01T23:00 01-02T23:00"),
        ("30 1 * * *", NEW_YORK, "2027-11-06T16:00Z", "11-07T05:30 11-08T06:30"),
        ("30 1 * * *", NEW_YORK, "2027-11-07T06:10Z", "11-08T06:30"),
        ("30 2 * * *", NEW_YORK, "2027-03-13T17:00Z", "03-14T07:00 03-15T06:30"),
        ("*/30 * * * *", NEW_YORK, "2027-11-07T05:15Z", "11-07T05:30 11-07T06:00 11-07T06:30"),
        ("0 0 13 * FRI", "UTC", NOON, "01-08T00:00 01-13T00:00 01-15T00:00"),
        ("0 0 */2 * MON", "UTC", NOON, "01-11T00:00 01-25T00:00"),
        ("0 9 L * *", "UTC", NOON, "01-31T09:00 02-28T09:00"),
        ("0 9 * * MON#2", "UTC", NOON, "01-11T09:00 02-08T09:00"),
        ("0 9-9 * * MON-MON", "UTC", NOON, "01-04T09:00 01-11T09:00"),
        ("59/5 9 * * 7/2", "UTC", NOON, "01-03T09:59 01-10T09:59"),
        ("0 0 15 * mon#2", "UTC", NOON, "01-11T00:00 01-15T00:00 02-08T00:00"),
        ("0 0 * * 5L", "UTC", NOON, "01-29T00:00 02-26T00:00"),
        ("0 */5 * * * *", "UTC", NOON, "01-01T12:05 01-01T12:10"),
        ("0 15 10 ? * MON-FRI", "UTC", NOON, "01-04T10:15 01-05T10:15"),
    ],
)
def test_the_next_times(expression, zone, after, wanted):
    done = preview(expression, zone, after, len(wanted.split()))
    times = [datetime.fromisoformat(text).astimezone(UTC) for text in json.loads(done.stdout)]
    assert " ".join(f"{time:%m-%dT%H:%M}" for time in times) == wanted


@pytest.mark.parametrize(
    ("expression", "zone", "cause"),
    [
        ("0 0 9 ? * 2", "UTC", "ambiguous"),
        ("0 0 30 2 *", "UTC", "never fires"),
        ("0 9 * * *", "Europe/Berln", "did you mean 'Europe/Berlin'"),
        ("0 9 * *", "UTC", "five fields"),
        ("61 9 * * *", "UTC", "invalid minute, '61'"),
        ("0 9 * * foo", "UTC", "invalid weekday, 'foo'"),
        ("*/90 * * * *", "UTC", "longer than its field"),
        ("R 9 * * *", "UTC", "servers would disagree"),
        ("@dayly", "UTC", "did you mean '@daily'"),
    ],
)
def test_refusals(expression, zone, cause):
    done = preview(expression, zone, NOON)
    assert (done.exit_code, cause in done.stderr) == (2, True), done.output


def field(low, high):
    number = st.integers(low, high)
    pair = st.lists(number, min_size=2, max_size=2).map(sorted)
    return st.one_of(
        st.just("*"),
        number.map(str),
        st.integers(2, high).map("*/{}".format),
        pair.map(lambda p: f"{p[0]}-{p[1]}"),
        pair.map(lambda p: f"{p[0]},{p[1]}"),
        pair.filter(lambda p: p[0] < p[1]).map(lambda p: f"{p[0]}-{p[1]}/2"),
    )


CHANGES = [
    (NEW_YORK, "2027-03-14T07:00Z"),
    (NEW_YORK, "2027-11-07T06:00Z"),
    ("Europe/Berlin", "2027-03-28T01:00Z"),
    ("Europe/Berlin", "2027-10-31T01:00Z"),
    ("Australia/Sydney", "2027-04-03T16:00Z"),
    ("Asia/Kathmandu", "2028-02-28T12:00Z"),
]
ANY = st.just("*")


@settings(max_examples=400)
@given(
    st.tuples(field(0, 59), field(0, 4), ANY | field(1, 28), ANY | field(1, 12), ANY | field(0, 7)),
    st.sampled_from(CHANGES),
    st.integers(-3000, -61),
)
def test_it_agrees_with_cronsim(fields, change, minutes):
    expression, zone = " ".join(fields), change[0]
    start = datetime.fromisoformat(change[1]) + timedelta(minutes=minutes)
    moment = int(start.timestamp())
    oracle = CronSim(expression, start.astimezone(zoneinfo.ZoneInfo(zone)))
    for wanted in itertools.islice(oracle, 8):
        moment = next_fire(expression, zone, moment)
        assert moment == wanted.timestamp()
