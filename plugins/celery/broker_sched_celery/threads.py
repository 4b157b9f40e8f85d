"""Mends the parts of Celery's worker state that are unsafe when tasks run on threads."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from celery import _state, result
from celery.worker import state


class _InTask(threading.local):
    """Celery's flag that forbids `result.get()` inside a task, for each thread by itself.

    A chord lifts Celery's one flag for a moment, and two threads would undo each other's change.
    """

    is_set = False

    def __bool__(self) -> bool:
        return self.is_set


in_task = _InTask()


@functools.cache
def make_safe() -> None:
    _state._task_join_will_block = in_task
    result.task_join_will_block = in_task.__bool__
    result._set_task_join_will_block = functools.partial(setattr, in_task, "is_set")
    for ids in (state.revoked, state.successful_requests):
        lock = threading.RLock()
        for method in ("add", "update", "purge"):
            setattr(ids, method, _locked(getattr(ids, method), lock))


def _locked(function: Callable[..., Any], lock: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return function(*args, **kwargs)

    return call
