"""Celery's time limits and rate limits, in our terms."""

import contextlib
import math
import signal
import threading
from collections.abc import Iterator
from typing import Any

from celery import Celery, Task
from celery.exceptions import SoftTimeLimitExceeded
from celery.utils.time import rate

from broker_sched import InvalidJob, Limit, SoftTimeout
from broker_sched_celery.names import our_name

_NEVER = 1e9
"""A soft limit needs a child process, and a job gets one by having a timeout."""
_CLEAN_UP_SECONDS = 1
_MOST_PERMITS = 100_000

TimeLimits = tuple[float | None, float | None]
"""The hard limit and the soft one, in seconds."""


class HardTimeLimit(SoftTimeout):
    """Ends a job as timed out, once its task has been interrupted at its hard limit."""


def time_limits(task: Task | None, given: Any = None) -> TimeLimits:
    """`given` is the message's own pair, which comes first."""
    try:
        hard, soft = given or (None, None)
    except (TypeError, ValueError):
        hard = soft = given
    if task is not None:
        hard, soft = hard or task.time_limit, soft or task.soft_time_limit
    if not all(isinstance(each, int | float | None) for each in (hard, soft)):
        raise InvalidJob(f"its time limits are no two numbers: {hard!r:.30} and {soft!r:.30}")
    return hard or None, soft or None


def timeout(limits: TimeLimits) -> float | None:
    """When the worker kills a job's child process, if the child has not stopped the task itself."""
    hard, soft = limits
    return hard + _CLEAN_UP_SECONDS if hard else soft and _NEVER


@contextlib.contextmanager
def enforced(limits: TimeLimits, request: Any) -> Iterator[None]:
    """Interrupts the task at each of its limits. That needs the main thread of a child process."""
    hard, soft = limits
    if not (hard or soft) or threading.current_thread() is not threading.main_thread():
        yield
        return
    is_up = False

    def on_hard_limit(*_: object) -> None:
        nonlocal is_up
        is_up = True
        raise SystemExit  # As in Celery, so that `finally` runs and `except Exception` does not.

    def on_soft_limit(*_: object) -> None:
        if hard and soft:
            _set_alarm(hard - soft, on_hard_limit)
        request.on_timeout(True, soft)
        raise SoftTimeLimitExceeded

    previous = signal.getsignal(signal.SIGALRM)
    try:
        if soft and soft < (hard or math.inf):
            _set_alarm(soft, on_soft_limit)
        else:
            _set_alarm(hard or 0, on_hard_limit)
        yield
    except SystemExit:
        if is_up:
            raise HardTimeLimit(f"the task did not finish within {hard:g} s") from None
        raise
    finally:
        _set_alarm(0, previous)


def _set_alarm(seconds: float, handler: Any) -> None:
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)


def rate_limit(celery: Celery, task: Task) -> Limit | None:
    """Celery spaces starts evenly, so the period is a second or the gap between two starts."""
    per_second = rate(task.rate_limit)
    if not per_second or celery.conf.worker_disable_rate_limits:
        return None
    count = min(max(math.floor(per_second), 1), _MOST_PERMITS)
    seconds = f"{count / per_second:.6f}".rstrip("0").removesuffix(".")
    return Limit(our_name(task.name), rate=f"{count}/{seconds}s")
