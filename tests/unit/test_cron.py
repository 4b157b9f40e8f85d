import itertools
import json
import zoneinfo
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner
from cronsim import CronSim
from hypothesis import given, settings
from hypothesis import strategies as st

from broker_sched import App, Job
from broker_sched.cli.main import main
from broker_sched.model.cron import next_fire

NOON = "2027-01-01T12:00Z"
NEW_YORK = "America/New_York"


def preview(expression, zone, after, count=2, dialect=None):
    args = ["schedules", "preview", expression, "--tz", zone, "--after", after, "-n", count]
    args += ["--dialect", dialect] if dialect else []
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
    assert_times(preview(expression, zone, after, len(wanted.split())), wanted)


def assert_times(done, wanted):
    times = [datetime.fromisoformat(text).astimezone(UTC) for text in json.loads(done.stdout)]
    assert " ".join(f"{time:%m-%dT%H:%M}" for time in times) == wanted


@pytest.mark.parametrize(
    ("expression", "dialect", "wanted"),
    [
        ("0 7 * * ? *", None, "01-02T07:00 01-03T07:00"),
        ("0 */12 * * ? *", None, "01-02T00:00 01-02T12:00"),
        ("0 0 */30 * ? *", None, "01-31T00:00 02-01T00:00"),
        ("0 9 ? * 2-6 *", None, "01-04T09:00 01-05T09:00"),
        ("0 0 0 * ? *", None, "01-02T00:00 01-03T00:00"),
        ("cron(0 23 ? * FRI *)", None, "01-01T23:00 01-08T23:00"),
        ("cron(0 9 ? * 2 *)", None, "01-04T09:00 01-11T09:00"),
        ("0 9 ? * 6L 2020-2199", "AWS", "01-29T09:00 02-26T09:00"),
        ("0 58 10-17 1/1 * ? *", None, "01-01T12:58 01-01T13:58"),
        ("0 0 9 ? * 6#3 *", None, "01-15T09:00 02-19T09:00"),
        ("0 0 9 ? * 2/2 *", None, "01-04T09:00 01-06T09:00 01-08T09:00 01-11T09:00"),
        ("0 0 9 ? * L", "quartz", "01-02T09:00 01-09T09:00"),
        ("0 30 10 LW * ?", None, "01-29T10:30 02-26T10:30 03-31T10:30"),
        ("0 30 10 L-3 * ?", None, "01-28T10:30 02-25T10:30"),
        ("0 0 5 1/1 * MON-FRI", None, "01-04T05:00 01-05T05:00"),
        ("0 0 5 15 * MON-SUN", None, "01-15T05:00 02-15T05:00"),
        ("0 5 1-31 * MON", None, "01-02T05:00 01-03T05:00"),
        ("0 2 * * Sunday", None, "01-03T02:00 01-10T02:00"),
        ("'0 2 1 February, March *'", None, "02-01T02:00 03-01T02:00"),
        ("CRON_TZ=Asia/Tokyo 0 2 * * *", None, "01-01T17:00 01-02T17:00"),
        ("TZ=asia/tokyo @daily", None, "01-01T15:00 01-02T15:00"),
        ("0 0 12 ? * 2", "quartz", "01-04T12:00 01-11T12:00"),
        ("0 0 12 ? * 2", "spring", "01-05T12:00 01-12T12:00"),
        ("0 0 12 * * */2", "spring", "01-03T12:00 01-04T12:00 01-06T12:00"),
        ("0 0 0 1-7 * MON", "spring", "01-04T00:00 02-01T00:00"),
    ],
)
def test_the_forms_of_other_schedulers(expression, dialect, wanted):
    done = preview(expression, "UTC", NOON, len(wanted.split()), dialect)
    assert done.stderr == ""
    assert_times(done, wanted)


def test_an_open_step_keeps_its_rhythm_when_the_clocks_go_back():
    done = preview("0 0 0/1 * * ?", NEW_YORK, "2027-11-07T04:30Z", 3)
    assert_times(done, "11-07T05:00 11-07T06:00 11-07T07:00")
    for daily in ("0 0 1/24 * * ?", "0 0/60 1 * * ?"):
        assert_times(preview(daily, NEW_YORK, "2027-11-07T04:30Z"), "11-07T05:00 11-08T06:00")


def test_years_without_end_are_taken_once_they_have_begun():
    begun = (datetime.now(UTC) - timedelta(hours=12)).year
    assert_times(preview(f"0 0 9 * * ? {begun}/1", "UTC", NOON), "01-02T09:00 01-03T09:00")
    assert "cannot be limited" in preview(f"0 0 9 * * ? {begun + 2}/1", "UTC", NOON).stderr


def test_two_day_fields_keep_their_released_meaning_with_a_warning():
    done = preview("0 0 0 1-7 * MON", "UTC", NOON)
    assert_times(done, "01-02T00:00 01-03T00:00")
    assert (
        'as in Unix. Spring fires only on a day that is both: for that, set dialect to "spring"'
        in done.stderr
    )
    app = App()
    with pytest.warns(UserWarning, match="schedule 's': .* has two readings"):
        app.schedule("s", Job("t"), cron="0 0 0 1-7 * MON")
    app.schedule("spring", Job("t"), cron="0 0 0 1-7 * MON", dialect="spring")
    assert "Spring counts from Monday" in preview("0 0 12 ? * */2", "UTC", NOON).stderr
    assert "move it to the front" in preview("* * * * * */5", "UTC", NOON).stderr


@pytest.mark.parametrize(
    ("expression", "zone", "cause"),
    [
        ("0 0 9 ? * 2", "UTC", "ambiguous"),
        ("0 0 12 ? * 2", "UTC", 'set dialect to "quartz" or "spring"'),
        ("@every 5m", "UTC", "write every=300"),
        ("rate(1 hour)", "UTC", "write every=3600"),
        ("0 9 1 1 ? 2031", "UTC", "cannot be limited to the years"),
        ("cron(0 9 ? * 0 *)", "UTC", "are 1 to 7"),
        ("cron(0 9 * * *)", "UTC", "for aws has six fields, not 5"),
        ("0 0 L-30 2 *", "UTC", "never fires"),
        ("CRON_TZ=Asia/Tokyo 0 2 * * *", "Europe/Berlin", "but its CRON_TZ is Asia/Tokyo"),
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
