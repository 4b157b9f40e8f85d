"""Priorities: 1 to 10, higher first."""

from enum import IntEnum


class Priority(IntEnum):
    LOW = 1
    MEDIUM = 4
    HIGH = 7
    CRITICAL = 10


_SPELLINGS = {str(n): n for n in range(1, 11)} | {p.name.lower(): p.value for p in Priority}


def read_priority(value: int | str) -> int:
    number = _SPELLINGS.get(str(value).strip().lower())
    if number is None:
        raise ValueError(
            f"priority must be 1 to 10, low, medium, high or critical, not {str(value)[:40]!r}"
        )
    return number


def from_property(priority: int | None) -> int:
    """The priority that an AMQP property stands for. That may be missing, or as high as 255."""
    return min(priority or Priority.MEDIUM.value, Priority.CRITICAL.value)
