"""Cron expressions in a time zone.

croniter finds the wall-clock times, and we decide what a change of the clocks does to them, as
cron does: a fixed time fires once, and a wildcard keeps its rhythm.
"""

import calendar
import contextlib
import functools
import re
import zoneinfo
from datetime import datetime, timedelta

from croniter import CroniterBadDateError, CroniterError, croniter

from broker_sched.model.cron_dialects import Cron, readings

_EPOCH = datetime(1970, 1, 1)  # noqa: DTZ001
_SECOND = timedelta(seconds=1)
_FIELDS = ("second", "minute", "hour", "day", "month", "weekday")
_BEFORE_LAST_DAY = re.compile(r"l-([12]?\d|30)")
_MOST_YEARS = 50


@functools.lru_cache(maxsize=4096)
def read_cron(expression: str, dialect: str | None = None) -> Cron:
    """Returns the likeliest reading that is valid, or raises `ValueError`."""
    problems = []
    for cron in readings(expression, dialect):
        try:
            _next_wall(cron, _EPOCH.replace(year=2000))
        except CroniterBadDateError:
            problems.append("never fires")
        except CroniterError:
            problems.append(f"has {_describe_bad_field(cron)}")
        else:
            return cron
    text = " ".join(expression[:1000].lower().split())
    raise ValueError(f"the cron expression {text!r} {problems[0]}")


def _describe_bad_field(cron: Cron) -> str:
    """Names the field that is invalid. croniter's own message quotes all six, and names none."""
    for name in _FIELDS:
        alone = " ".join(getattr(cron, each) if each == name else "*" for each in _FIELDS)
        if not croniter.is_valid(alone, second_at_beginning=True):
            return f"an invalid {name}, {getattr(cron, name)!r}"
    return "fields that do not go together"


@functools.lru_cache(maxsize=4096)
def next_fire(expression: str, zone_name: str, after: int, dialect: str | None = None) -> int:
    """The first time after `after` at which the expression fires, in seconds since 1970."""
    cron, zone = read_cron(expression, dialect), zoneinfo.ZoneInfo(zone_name)
    now = datetime.fromtimestamp(after, zone).replace(tzinfo=None, fold=0)
    first, second = _instants(now, zone)
    if cron.is_fixed and first < second == after:  # This hour's times fired in its first pass.
        now = datetime.fromtimestamp(_offset_change(zone, first, second) - 1, zone).replace(
            tzinfo=None
        )
    found = _next_instant(cron, zone, now, after)
    if not cron.is_fixed and after == first < second:  # The clocks are about to go back.
        change = _offset_change(zone, first, second)
        repeated = datetime.fromtimestamp(change, zone).replace(tzinfo=None, fold=0)
        again = _instants(_next_wall(cron, repeated - _SECOND), zone)[1]
        return min(found, again)
    return found


def _next_instant(cron: Cron, zone: zoneinfo.ZoneInfo, wall: datetime, after: int) -> int:
    """The first match after `wall`. A fixed time in a skipped hour fires when that hour ends."""
    while True:
        first, second = _instants(wall := _next_wall(cron, wall), zone)
        if first <= second:
            return first if first > after else second
        gap_end = _offset_change(zone, second, first)
        if cron.is_fixed:
            return gap_end
        wall = datetime.fromtimestamp(gap_end, zone).replace(tzinfo=None) - _SECOND


def _next_wall(cron: Cron, wall: datetime) -> datetime:
    """The next matching wall-clock time, with no regard to any time zone.

    croniter gets one day field at a time, since how it joins the two depends on their form.
    """
    if cron.day == "*" or cron.weekday == "*":
        return _next_by_one_day_field(cron, wall)
    by_day, by_weekday = cron._replace(weekday="*"), cron._replace(day="*")
    if not cron.needs_both_days:
        found = [_next_by_one_day_field(by_weekday, wall)]
        with contextlib.suppress(CroniterBadDateError):
            found.append(_next_by_one_day_field(by_day, wall))
        return min(found)
    last_year = wall.year + _MOST_YEARS
    while wall.year <= last_year:
        on_day = _next_by_one_day_field(by_day, wall)
        if (on_weekday := _next_by_one_day_field(by_weekday, on_day - _SECOND)) == on_day:
            return on_day
        wall = on_weekday - _SECOND
    raise CroniterBadDateError


def _next_by_one_day_field(cron: Cron, wall: datetime) -> datetime:
    if before_last := _BEFORE_LAST_DAY.fullmatch(cron.day):
        return _next_before_last_day(cron, wall, days=int(before_last[1]))
    times = croniter(
        " ".join(getattr(cron, name) for name in _FIELDS), wall, second_at_beginning=True
    )
    return _EPOCH + timedelta(seconds=times.get_next(float))


def _next_before_last_day(cron: Cron, wall: datetime, days: int) -> datetime:
    """For a day like `L-3`, which croniter lacks."""
    last_year = wall.year + _MOST_YEARS
    while wall.year <= last_year:
        found = _next_by_one_day_field(cron._replace(day="*"), wall)
        last = calendar.monthrange(found.year, found.month)[1]
        if found.day == last - days:
            return found
        day_before = last - days - 1 if found.day < last - days else last
        wall = found.replace(day=day_before, hour=23, minute=59, second=59)
    raise CroniterBadDateError


def _instants(wall: datetime, zone: zoneinfo.ZoneInfo) -> tuple[int, int]:
    """The two instants that a wall-clock time can mean.

    They are equal for most times. In a repeated hour the first is earlier, and in a skipped hour
    it is later.
    """
    first, second = (int(wall.replace(tzinfo=zone, fold=fold).timestamp()) for fold in (0, 1))
    return first, second


def _offset_change(zone: zoneinfo.ZoneInfo, early: int, late: int) -> int:
    """The second between two instants at which the zone's offset changes."""
    before = datetime.fromtimestamp(early, zone).utcoffset()
    while late - early > 1:
        middle = (early + late) // 2
        is_before = datetime.fromtimestamp(middle, zone).utcoffset() == before
        early, late = (middle, late) if is_before else (early, middle)
    return late
