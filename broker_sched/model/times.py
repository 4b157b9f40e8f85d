"""Moments and durations, as people and other programs write them."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

LONGEST_WAIT = 100 * 365 * 86_400
_LONGEST_AGE = 50 * 365 * 86_400
_UNIT_SECONDS = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86_400: "d day days",
        7 * 86_400: "w week weeks",
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"(\d{1,12}(?:\.\d*)?|\.\d+)"
_AMOUNT = re.compile(rf"{_NUMBER} ?({'|'.join(_UNIT_SECONDS)})(?![a-z]) ?")


def read_time(text: str, field: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise ValueError(
            f"{field} must be ISO 8601, like 2027-01-31T09:00:00Z, not {text[:40]!r}"
        ) from None
    if moment.tzinfo is None:
        raise ValueError(f"{field} has no offset, so it is ambiguous: add Z or +01:00")
    if not 1970 < moment.year < 3000:
        raise ValueError(f"{field} must lie in the years 1971 to 2999")
    return moment


def read_duration(text: str) -> float:
    """The seconds in a text like 90, 500ms, 1h30m or 2 days."""
    text = " ".join(text.lower().split())
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if not text or len(text) > 100 or _AMOUNT.sub("", text):
        raise ValueError("a duration is seconds, or like 500ms, 15m, 2h or 7d")
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _AMOUNT.findall(text))


def to_seconds(duration: Any) -> Any:
    """The seconds in a `timedelta` or a text. Anything else is returned for the caller to check."""
    if isinstance(duration, str):
        return read_duration(duration)
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def read_time_or_age(text: str, field: str) -> datetime:
    """Reads an ISO 8601 time, or an age like 15m, which means that long ago."""
    if text.strip().lower().endswith(tuple(_UNIT_SECONDS)):
        with suppress(ValueError):  # "yesterday" ends in a unit too.
            return datetime.now(UTC) - timedelta(seconds=min(read_duration(text), _LONGEST_AGE))
    try:
        return read_time(text, field)
    except ValueError as error:
        raise ValueError(f"{error}; or give an age like 15m") from None


def epoch(text: str | None) -> float | None:
    """Seconds since 1970, of a time that `read_time` has accepted."""
    return None if text is None else read_time(text, "a time").timestamp()


def moment(seconds: float) -> datetime:
    """Seconds since 1970 as a datetime in UTC."""
    return datetime.fromtimestamp(seconds, UTC)


def iso_time(seconds: float) -> str:
    """A time in ISO 8601, as in 2027-01-31T09:00:00Z."""
    return moment(seconds).isoformat().replace("+00:00", "Z")
