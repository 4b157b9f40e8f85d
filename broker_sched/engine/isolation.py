"""Keeps a failure with the row that caused it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.store.backends import is_about_the_data
from broker_sched.store.sql import DatabaseError, NeedsExclusive, cause_of

T = TypeVar("T")


def isolate(
    work: UnitOfWork,
    items: Sequence[T],
    act: Callable[[Sequence[T]], None],
    on_failure: Callable[[T, str], None],
) -> None:
    """Acts on all items at once. If that fails, it finds by halving the items that cause it."""
    if not items:
        return
    try:
        with work.savepoint():
            act(items)
    except Exception as error:
        cause = blame(work, error)
        if len(items) == 1:
            on_failure(items[0], cause)
        else:
            middle = len(items) // 2
            isolate(work, items[:middle], act, on_failure)
            isolate(work, items[middle:], act, on_failure)


def blame(work: UnitOfWork, error: Exception) -> str:
    """Describes an error that a row has caused. Any other error is raised again."""
    if isinstance(error, NeedsExclusive):
        raise error
    if not isinstance(error, DatabaseError):
        return f"{type(error).__name__}: {cause_of(error)}"
    if not is_about_the_data(work.connection, error):
        raise error
    work.require_exclusive()  # It may be only a race between two inserts.
    return f"the database refused it: {cause_of(error)}"
