"""Moments and durations, as people and other programs write them."""

import re
from datetime import UTC, datetime, timedelta

LONGEST_WAIT = 100 * 365 * 86_400
_LONGEST_AGE = 50 * 365 * 86_400
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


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
    """The seconds in a text like 90, 500ms or 2h."""
    match = re.fullmatch(r"(\d{1,12}\.?\d*|\.\d+) ?(ms|s|m|min|h|d)?", text.strip().lower())
    if not match:
        raise ValueError("a duration is seconds, or like 500ms, 15m, 2h or 7d")
    return float(match[1]) * _UNIT_SECONDS[match[2] or "s"]


def read_time_or_age(text: str, field: str) -> datetime:
    """Reads an ISO 8601 time, or an age like 15m, which means that long ago."""
    try:
        if text.strip().lower().endswith(("s", "m", "min", "h", "d")):
            return datetime.now(UTC) - timedelta(seconds=min(read_duration(text), _LONGEST_AGE))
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
