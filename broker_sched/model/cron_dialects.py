"""Reads cron as it is written for Unix, Kubernetes, Spring, Quartz or AWS, into one form.

Unix has five fields. Spring has six, with the seconds first. Quartz has those and may add the year.
AWS has six, with no seconds and the year last. The last two need `?` in one of their day fields,
and number the weekdays from Sunday as 1.
"""

import contextlib
import re
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from broker_sched.model.errors import nearest
from broker_sched.model.times import read_duration

SPRING, QUARTZ, AWS = "spring", "quartz", "aws"
DIALECTS = (SPRING, QUARTZ, AWS)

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
_MAXIMA = (59, 59, 23, 31, 12, _SUNDAY)
_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_LONG_NAME = re.compile(
    r"sunday|monday|tues(?:day)?|wednesday|thur(?:sday|s)?|friday|saturday|january|february|march"
    r"|april|june|july|august|sept(?:ember)?|october|november|december"
)
_ZONE_PREFIX = re.compile(r"(?:CRON_)?TZ=(\S+) ", re.IGNORECASE)
_INTERVAL = re.compile(r"@every (.+)|rate ?\((.+)\)")
_WEEKDAY_NUMBER = re.compile(r"(?<![#/\d])\d+")
_ENDLESS_YEARS = re.compile(r"[*?](/1)?|(?P<first>\d{4})(/1|-(2099|21\d\d))")
_LAST_ZONE = timezone(timedelta(hours=-12))


class Cron(NamedTuple):
    second: str
    minute: str
    hour: str
    day: str
    month: str
    weekday: str
    """From Sunday as 0."""
    needs_both_days: bool = False
    """Whether a date must match the day and the weekday, and not just one of them."""
    is_fixed: bool = True
    """Whether it names times of day. If not, it keeps its rhythm when the clocks change."""
    warning: str | None = None
    was_misread: bool = False
    """Whether release 0.1 took it for other times."""


def split_zone(expression: str) -> tuple[str | None, str]:
    """The zone that `CRON_TZ=` names, if any, and the rest of the expression."""
    text = " ".join(expression[:1000].split()).strip("'\"")
    prefix = _ZONE_PREFIX.match(text)
    return (prefix[1], text[prefix.end() :]) if prefix else (None, text)


def readings(expression: str, dialect: str | None) -> list[Cron]:
    """The ways to read an expression, the likeliest first. The caller checks the fields' values."""
    text = re.sub(r" ?, ?", ",", split_zone(expression)[1].lower())
    _refuse_interval(text)
    if text.startswith("@"):
        if text not in _MACROS:
            raise ValueError(f"unknown cron macro {text[:40]!r}{nearest(text, _MACROS)}")
        return [_from_unix(_MACROS[text].split())]
    if wrapped := re.fullmatch(r"cron ?\((.*)\)", text):
        text, dialect = wrapped[1], dialect or AWS
    fields = _LONG_NAME.sub(lambda name: name[0][:3], text).split()
    if any(re.search(r"(?<![a-z])[rh](?![a-z])", field) for field in fields):
        raise ValueError("R and H are not supported in cron expressions: servers would disagree")
    match dialect, len(fields):
        case None, 5:
            return [_from_unix(fields)]
        case None, 6:
            return _guess(fields)
        case "spring", 6:
            return [_from_spring(fields)]
        case ("quartz", 6 | 7) | (None, 7):
            return [_from_quartz(fields)]
        case "aws", 6:
            return [_from_quartz(["0", *fields])]
    wanted = {None: "five fields, or six with seconds first", QUARTZ: "six or seven fields"}
    kind = f"an expression for {dialect}" if dialect else "a cron expression"
    raise ValueError(f"{kind} has {wanted.get(dialect, 'six fields')}, not {len(fields)}")


def _refuse_interval(text: str) -> None:
    if interval := _INTERVAL.fullmatch(text):
        fix = "give every= its length in seconds"
        with contextlib.suppress(ValueError):
            fix = f"write every={read_duration(interval[1] or interval[2]):.15g}"
        raise ValueError(f"{text[:40]!r} is an interval, not a cron expression: {fix}")


def _guess(fields: list[str]) -> list[Cron]:
    """Reads six fields with no dialect. A `?` stands for a day, so its place tells AWS's form."""
    is_like_aws = "?" in (fields[2], fields[4]) and re.fullmatch(r"[*?]|\d{4}.*", fields[5])
    if is_like_aws and fields[3] != "?":
        return _aws_or_else_seconds_first(fields)
    if "?" in fields and _WEEKDAY_NUMBER.search(fields[5]):
        raise ValueError(
            f"the weekday {fields[5]!r} is ambiguous, since Quartz counts from Sunday as 1 and "
            'Spring from Monday: use a weekday name, like MON, or set dialect to "quartz" or '
            '"spring"'
        )
    cron = _convert(fields)
    if cron.needs_both_days:
        return [_warn_of_weekday_step(cron)]
    # No scheduler that has seconds lets a field with every value overrule the other.
    if _has_every_value(cron.day, range(1, 32)) or _has_every_value(cron.weekday, range(7)):
        return [cron._replace(needs_both_days=True, was_misread=True), cron]
    warning = (
        f"it fires on day {fields[3]} of the month and also on weekday {fields[5].upper()}, as in "
        'Unix. Spring fires only on a day that is both: for that, set dialect to "spring"'
    )
    return [cron._replace(warning=warning)]


def _aws_or_else_seconds_first(fields: list[str]) -> list[Cron]:
    """Some schedulers take `?` in any field, so what is not valid for AWS may be theirs."""
    seconds_first = []
    with contextlib.suppress(ValueError):
        seconds_first = [_convert(fields)]
    try:
        return [_from_quartz(["0", *fields])._replace(was_misread=True), *seconds_first]
    except ValueError:
        if seconds_first and fields[5] in "*?":
            return seconds_first
        raise


def _warn_of_weekday_step(cron: Cron) -> Cron:
    if not re.fullmatch(r"\*/([2-9]|\d\d+)", cron.weekday):
        return cron
    warning = (
        f"{cron.weekday} picks weekdays from Sunday on, as in Unix and Quartz. Spring counts from "
        'Monday: for that, set dialect to "spring". If it is meant for the seconds, as croniter '
        "reads it, move it to the front"
    )
    return cron._replace(warning=warning)


def _has_every_value(field: str, values: range) -> bool:
    names = {name: str(number) for number, name in enumerate(_DAYS)}
    numbers = re.sub("[a-z]{3}", lambda name: names.get(name[0], ""), field.replace("-sun", "-7"))
    listed = ",".join(_expand(part, values.stop) for part in numbers.split(","))
    return set(listed.split(",")) >= set(map(str, values))


def _from_unix(fields: list[str]) -> Cron:
    return _convert(["0", *fields])


def _from_spring(fields: list[str]) -> Cron:
    weekday = re.sub(r"\*/", "1-7/", fields[5])  # Its week begins on Monday.
    return _convert([*fields[:5], weekday])._replace(needs_both_days=True)


def _is_every_year(field: str) -> bool:
    """Whether the years have begun in every time zone, and have no end to speak of."""
    years = _ENDLESS_YEARS.fullmatch(field)
    return years is not None and int(years["first"] or 0) <= datetime.now(_LAST_ZONE).year


def _from_quartz(fields: list[str]) -> Cron:
    if fields[6:] and not _is_every_year(fields[6]):
        raise ValueError(
            f"a schedule cannot be limited to the years {fields[6]!r}: write * for the year, or "
            "submit a job with run_at for a single date"
        )

    def as_name(number: re.Match[str]) -> str:
        if not 1 <= int(number[0]) <= len(_DAYS):
            raise ValueError(f"the weekdays of Quartz and AWS are 1 to 7, not {number[0]}")
        return _DAYS[int(number[0]) - 1]

    weekday = "sat" if fields[5] == "l" else _WEEKDAY_NUMBER.sub(as_name, fields[5])
    weekday = re.sub(r"(?<!-)\b([a-z]{3})/", r"\1-sat/", weekday)
    return _convert([*fields[:5], weekday])._replace(needs_both_days=True)


def _convert(fields: list[str]) -> Cron:
    """Takes six fields with the seconds first, and the weekdays of Unix."""
    fields = ["*" if field == "?" else field for field in fields]
    for field, maximum in zip(fields, _MAXIMA, strict=True):
        if any(int(step) > maximum + 1 for step in re.findall(r"/(\d{1,9})", field)):
            raise ValueError(f"the step in {field!r} is longer than its field: use `every`")
    if fields[3] == "lw":
        fields[3] = "31w"  # croniter takes a month's last day for one that the month lacks.
    second, minute, hour, day, month, weekday = (
        ",".join(_expand(part, maximum) for part in field.split(","))
        for field, maximum in zip(fields, _MAXIMA, strict=True)
    )
    has_wildcard = any(field.startswith("*") for field in fields[1:3])
    # `0/15` is how Quartz writes `*/15`. But `0/60` is a single value.
    has_open_step = any(
        re.fullmatch(r"0/\d+", written) and "," in listed
        for written, listed in ((fields[1], minute), (fields[2], hour))
    )
    return Cron(
        second=second,
        minute=minute,
        hour=hour,
        day=day,
        month=month,
        weekday=weekday,
        needs_both_days=day.startswith("*") or weekday.startswith("*"),
        is_fixed=not (has_wildcard or has_open_step),
        was_misread=has_open_step and not has_wildcard,
    )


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
