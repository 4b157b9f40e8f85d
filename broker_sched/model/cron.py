"""Cron expressions in a time zone.

croniter finds the wall-clock times, and we decide what a change of the clocks does to them, as
cron does: a fixed time fires once, and a wildcard keeps its rhythm.
"""

import contextlib
import functools
import re
import zoneinfo
from datetime import datetime, timedelta

from croniter import CroniterBadDateError, CroniterError, croniter

from broker_sched.model.errors import nearest

_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * sun",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_SUNDAY = 7
_FIELD_MAXIMA = (59, 59, 23, 31, 12, _SUNDAY)
_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_EPOCH = datetime(1970, 1, 1)  # noqa: DTZ001


@functools.cache
def _zones() -> dict[str, str]:
    return {name.lower(): name for name in zoneinfo.available_timezones() - {"localtime"}}


def read_zone(name: str) -> str:
    """The exact name of a time zone, however its case and spaces were typed."""
    if (found := _zones().get(wanted := name.strip().lower().replace(" ", "_"))) is None:
        cities = [zone for low, zone in _zones().items() if low.endswith(f"/{wanted}")]
        hint = f"; did you mean {cities[0]!r}?" if cities else nearest(name, _zones().values())
        raise ValueError(f"unknown timezone {name[:100]!r}{hint}")
    return found


@functools.lru_cache(maxsize=4096)
def read_cron(expression: str) -> str:
    """Checks a cron expression, and returns it in one spelling: six fields, seconds first."""
    text = " ".join(expression[:1000].lower().split())
    if text.startswith("@") and text not in _MACROS:
        raise ValueError(f"unknown cron macro {text[:40]!r}{nearest(text, _MACROS)}")
    fields = _MACROS.get(text, text).split()
    if len(fields) not in (5, 6):
        raise ValueError(
            f"a cron expression has five fields, or six with seconds first, not {len(fields)}"
        )
    if len(fields) == 6 and "?" in fields and re.search(r"(?<![#/])\d", fields[5]):
        raise ValueError(
            f"the weekday {fields[5]!r} is ambiguous, since Quartz counts from Sunday as 1 and "
            "Spring from Monday: use a weekday name, like MON"
        )
    if any(re.search(r"(?<![a-z])[rh](?![a-z])", field) for field in fields):
        raise ValueError("R and H are not supported in cron expressions: servers would disagree")
    fields = ["*" if field == "?" else field for field in ["0", *fields][-6:]]
    for field, maximum in zip(fields, _FIELD_MAXIMA, strict=True):
        if any(int(step) > maximum + 1 for step in re.findall(r"/(\d{1,9})", field)):
            raise ValueError(f"the step in {field!r} is longer than its field: use `every`")
    fields = [
        ",".join(_expand(part, maximum) for part in f.split(","))
        for f, maximum in zip(fields, _FIELD_MAXIMA, strict=True)
    ]
    try:
        _next_wall(" ".join(fields), _EPOCH.replace(year=2000))
    except CroniterBadDateError:
        raise ValueError(f"the cron expression {text!r} never fires") from None
    except CroniterError:
        raise ValueError(
            f"the cron expression {text!r} has {_describe_bad_field(fields)}"
        ) from None
    return " ".join(fields)


def _describe_bad_field(fields: list[str]) -> str:
    """Names the field that is invalid. croniter's own message quotes all six, and names none."""
    for place, name in enumerate(("second", "minute", "hour", "day", "month", "weekday")):
        alone = " ".join(field if n == place else "*" for n, field in enumerate(fields))
        if not croniter.is_valid(alone, second_at_beginning=True):
            return f"an invalid {name}, {fields[place]!r}"
    return "fields that do not go together"


def _expand(part: str, maximum: int) -> str:
    """Writes a range as a list, since croniter reads one like 9-9 as every value."""
    if maximum == _SUNDAY and (last := re.fullmatch(f"([0-7]|{'|'.join(_DAYS)})l", part)):
        return f"l{_DAYS.index(last[1]) if last[1] in _DAYS else int(last[1]) % 7}"
    if match := re.fullmatch(r"(\d+)(?:-(\d+))?(?:/([1-9]\d*))?", part):
        first, step = int(match[1]), int(match[3] or 1)
        if first <= (end := int(match[2] or (maximum if match[3] else first))) <= maximum:
            return ",".join(
                str(n % 7 if maximum == _SUNDAY else n) for n in range(first, end + 1, step)
            )
    return re.sub(r"^([a-z]{3})-\1(/\d+)?$", r"\1", re.sub(r"^7#", "0#", part))


@functools.lru_cache(maxsize=4096)
def next_fire(expression: str, zone_name: str, after: int) -> int:
    """The first time after `after` at which the expression fires, in seconds since 1970."""
    cron, zone = read_cron(expression), zoneinfo.ZoneInfo(zone_name)
    is_fixed = not any(field.startswith("*") for field in cron.split()[1:3])
    now = datetime.fromtimestamp(after, zone).replace(tzinfo=None, fold=0)
    first, second = _instants(now, zone)
    if is_fixed and first < second == after:  # This hour's times fired in its first pass.
        now = datetime.fromtimestamp(_offset_change(zone, first, second) - 1, zone).replace(
            tzinfo=None
        )
    found = _next_instant(cron, zone, now, after, is_fixed=is_fixed)
    if not is_fixed and after == first < second:  # The clocks are about to go back.
        change = _offset_change(zone, first, second)
        repeated = datetime.fromtimestamp(change, zone).replace(tzinfo=None, fold=0)
        again = _instants(_next_wall(cron, repeated - timedelta(seconds=1)), zone)[1]
        return min(found, again)
    return found


def _next_instant(
    cron: str, zone: zoneinfo.ZoneInfo, wall: datetime, after: int, *, is_fixed: bool
) -> int:
    """The first match after `wall`. A fixed time in a skipped hour fires when that hour ends."""
    while True:
        first, second = _instants(wall := _next_wall(cron, wall), zone)
        if first <= second:
            return first if first > after else second
        gap_end = _offset_change(zone, second, first)
        if is_fixed:
            return gap_end
        wall = datetime.fromtimestamp(gap_end, zone).replace(tzinfo=None) - timedelta(seconds=1)


def _next_wall(cron: str, wall: datetime) -> datetime:
    """The next matching wall-clock time, with no regard to any time zone."""
    *clock, day, month, weekday = cron.split()
    if not day.startswith("*") and not weekday.startswith("*"):
        # Either matches. croniter wants both where the weekday is an nth or last one.
        found = [_next_wall(" ".join([*clock, "*", month, weekday]), wall)]
        with contextlib.suppress(CroniterBadDateError):
            found.append(_next_wall(" ".join([*clock, day, month, "*"]), wall))
        return min(found)
    times = croniter(cron, wall, second_at_beginning=True, implement_cron_bug=True)
    return _EPOCH + timedelta(seconds=times.get_next(float))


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
