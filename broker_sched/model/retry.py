"""When a failed attempt is followed by another."""

import contextlib
import math
import random
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from broker_sched.model.errors import ConfigError
from broker_sched.model.times import LONGEST_WAIT, read_duration, to_seconds

LADDER_STEP_MS = 100
LADDER_LEVELS = 20
LONGEST_IN_LADDER = LADDER_STEP_MS * (2**LADDER_LEVELS - 1) / 1000
"""A longer wait is a row in the store."""
MOST_RETRIES = 1_000_000
_JITTER = 1.25

_Exceptions = type[BaseException] | tuple[type[BaseException], ...]


@dataclass(frozen=True)
class Retry:
    """Exponential backoff: retry n waits `delay * factor ** (n - 1)`, at most `max_delay`.

    Jitter adds up to a quarter. Exceptions in `give_up_on` dead-letter the job at once. So do all
    that are not in `retry_on`, if that is given.
    """

    max_retries: int = 3
    delay: float = 1.0
    factor: float = 2.0
    max_delay: float = 3600
    jitter: bool = True
    give_up_on: _Exceptions = ()
    retry_on: _Exceptions = ()

    def __post_init__(self) -> None:
        for name in ("delay", "max_delay"):
            with contextlib.suppress(ValueError):  # The check below says what it must be.
                object.__setattr__(self, name, to_seconds(getattr(self, name)))
        for name, low, high in (
            ("max_retries", 0, MOST_RETRIES),
            ("delay", 0, LONGEST_WAIT),
            ("factor", 1, 1000),
            ("max_delay", 0, LONGEST_WAIT),
        ):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not low <= value <= high:
                raise ConfigError(
                    f"Retry {name} must be a number from {low} to {high}, not {value!r}"
                )
        for name in ("give_up_on", "retry_on"):
            given = getattr(self, name)
            kinds = tuple(given) if isinstance(given, tuple | list | set) else (given,)
            if not all(isinstance(k, type) and issubclass(k, BaseException) for k in kinds):
                raise ConfigError(f"Retry {name} must name exception classes, not {given!r}")
            object.__setattr__(self, name, kinds)


def gives_up_on(policy: Retry, error: BaseException) -> bool:
    """Whether an exception fails its job at once. `RetryLater` never does."""
    if isinstance(error, RetryLater):
        return False
    if isinstance(error, (GiveUp, policy.give_up_on)):
        return True
    # A timeout is retried whatever the policy names, and so is a soft one.
    return bool(policy.retry_on) and not isinstance(error, (SoftTimeout, policy.retry_on))


def backoff(policy: Retry, attempt: int) -> float:
    """Seconds to wait after the given attempt failed."""
    # Past e**600 the cap has long applied, and a larger power would overflow.
    growth = math.exp(600) if (attempt - 1) * math.log(policy.factor) > 600 else None
    delay = policy.delay * (growth or policy.factor ** (attempt - 1))
    if not policy.jitter:
        return float(min(delay, policy.max_delay))
    # Leave room under the cap, so that jobs which reached it still spread out.
    return float(min(delay, policy.max_delay / _JITTER) * random.uniform(1, _JITTER))


class RetryLater(Exception):
    """Raise this in a task to retry after a given time. By default it spends one retry."""

    spend_retry = True

    def __init__(
        self, after: float | timedelta, message: str = "", *, spend_retry: bool = True
    ) -> None:
        seconds = after.total_seconds() if isinstance(after, timedelta) else _read_seconds(after)
        if not seconds <= LONGEST_WAIT:
            raise ValueError(f"a retry can wait at most 100 years, not {seconds} s")
        self.after: float = max(seconds, 0.0)
        self.spend_retry = spend_retry
        super().__init__(self.after, message)

    def __str__(self) -> str:
        return self.args[1] or f"the task asked for a retry in {self.after:g} s"


class GiveUp(Exception):
    """Raise this in a task or an executor to dead-letter the job at once."""


class Skip(Exception):
    """Raise this in a task to end its job as skipped. The steps that need it are skipped too."""


class SoftTimeout(Exception):
    """Raised inside a task whose `soft_timeout` is up, so that it can clean up."""


def _read_seconds(after: Any) -> float:
    try:
        return float(after)
    except ValueError:
        return read_duration(after)
    except TypeError:
        raise TypeError(f"RetryLater takes seconds or a timedelta, not {after!r}") from None
