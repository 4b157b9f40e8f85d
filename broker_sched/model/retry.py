"""When a failed attempt is followed by another."""

import math
import random
from dataclasses import dataclass
from datetime import timedelta

from broker_sched.model.errors import ConfigError

LADDER_STEP_MS = 100
LADDER_LEVELS = 20
LONGEST_DELAY = LADDER_STEP_MS * (2**LADDER_LEVELS - 1) / 1000
MOST_RETRIES = 1_000_000
_JITTER = 1.25


@dataclass(frozen=True)
class Retry:
    """Exponential backoff: retry n waits `delay * factor ** (n - 1)`, at most `max_delay`.

    Jitter adds up to a quarter. Exceptions in `give_up_on` dead-letter the job at once.
    """

    max_retries: int = 3
    delay: float = 1.0
    factor: float = 2.0
    max_delay: float = 3600
    jitter: bool = True
    give_up_on: type[BaseException] | tuple[type[BaseException], ...] = ()

    def __post_init__(self) -> None:
        for name, low, high in (
            ("max_retries", 0, MOST_RETRIES),
            ("delay", 0, LONGEST_DELAY),
            ("factor", 1, 1000),
            ("max_delay", 0, LONGEST_DELAY),
        ):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not low <= value <= high:
                raise ConfigError(
                    f"Retry {name} must be a number from {low} to {high}, not {value!r}"
                )
        given = self.give_up_on
        kinds = tuple(given) if isinstance(given, tuple | list | set) else (given,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise ConfigError(f"Retry give_up_on must name exception classes, not {given!r}")
        object.__setattr__(self, "give_up_on", kinds)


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
    """Raise this in a task to retry after a given time. It spends one retry."""

    def __init__(self, after: float | timedelta, message: str = "") -> None:
        seconds = after.total_seconds() if isinstance(after, timedelta) else float(after)
        if not seconds <= LONGEST_DELAY:
            raise ValueError(f"a retry can wait at most {LONGEST_DELAY} s, not {seconds}")
        self.after = max(seconds, 0.0)
        super().__init__(self.after, message)

    def __str__(self) -> str:
        return self.args[1] or f"the task asked for a retry in {self.after:g} s"


class GiveUp(Exception):
    """Raise this in a task or an executor to dead-letter the job at once."""
