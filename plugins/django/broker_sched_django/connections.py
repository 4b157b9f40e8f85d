"""Treats Django's connections around a job as Django does around a request."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, ParamSpec, TypeVar

from asgiref.sync import SyncToAsync, ThreadSensitiveContext
from django.core.cache import caches
from django.db import connections

from broker_sched.hooks import hookimpl
from broker_sched_django import under_test

log = logging.getLogger("broker_sched.django")

P = ParamSpec("P")
T = TypeVar("T")


class DjangoConnections:
    """The plugin that cleans up, on whichever thread a job's queries run."""

    def __init__(self) -> None:
        self._idle_threads: deque[futures.ThreadPoolExecutor] = deque()

    @hookimpl
    def wrap_execution(self) -> contextlib.AbstractContextManager[None]:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return _cleaning_up()
        return self._lending_a_thread()

    @contextlib.contextmanager
    def _lending_a_thread(self) -> Iterator[None]:
        """Gives an `async def` job its own thread for the ORM, as an ASGI request has.

        Otherwise all jobs would queue for asgiref's one thread, whose connection nobody closes.
        A hook cannot await, so this does by hand what `async with ThreadSensitiveContext()` does.
        """
        context, thread = ThreadSensitiveContext(), _BorrowedThread(self._idle_threads)
        SyncToAsync.context_to_thread_executor[context] = thread
        token = SyncToAsync.thread_sensitive_context.set(context)
        try:
            yield
        finally:
            SyncToAsync.thread_sensitive_context.reset(token)
            del SyncToAsync.context_to_thread_executor[context]
            thread.give_back()


async def install_default_executor() -> None:
    """Cleans up on the loop's shared threads too, where `asyncio.to_thread` and steps run."""
    asyncio.get_running_loop().set_default_executor(_CleaningPool(thread_name_prefix="asyncio"))


class _CleaningPool(futures.ThreadPoolExecutor):
    """Cleans up around each call, since its threads belong to no job."""

    def submit(
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> futures.Future[T]:
        def call() -> T:
            with _cleaning_up():
                return function(*args, **kwargs)

        return super().submit(call)


class _BorrowedThread(futures.Executor):
    """Runs one job's blocking calls. It takes a thread only at the first, as most jobs make none.

    Threads are used again, so that a connection can last for its CONN_MAX_AGE.
    """

    def __init__(self, idle: deque[futures.ThreadPoolExecutor]) -> None:
        self._idle = idle
        self._thread: futures.ThreadPoolExecutor | None = None
        self._clean_up = contextlib.ExitStack()

    def submit(
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> futures.Future[T]:
        if self._thread is None:
            try:
                self._thread = self._idle.pop()
            except IndexError:
                self._thread = futures.ThreadPoolExecutor(1, "broker-sched-django")
            self._thread.submit(self._clean_up.enter_context, _cleaning_up())
        return self._thread.submit(function, *args, **kwargs)

    def give_back(self) -> None:
        """Does not wait, since a cancelled job's query may still be running there."""
        if (thread := self._thread) is not None:
            thread.submit(self._clean_up.close).add_done_callback(
                lambda _: self._idle.append(thread)
            )


@contextlib.contextmanager
def _cleaning_up() -> Iterator[None]:
    """Closes this thread's stale connections before and after a job.

    `run_job` runs on its caller's thread, so the caller's transaction and a test's connections are
    left alone. What a job opens under test is closed, or the test database could not be dropped.
    """
    is_test = under_test.is_active()
    callers = [each for each in _open_connections() if is_test or each.in_atomic_block]

    def clean_up() -> None:
        for connection in _open_connections():
            if connection not in callers:
                _release(connection, may_keep=not is_test)

    clean_up()
    try:
        yield
    finally:
        clean_up()
        with _logging_failure("the caches"):
            caches.close_all()


def _open_connections() -> list[Any]:
    return [each for each in connections.all(initialized_only=True) if each.connection is not None]


def _release(connection: Any, *, may_keep: bool) -> None:
    connection.queries_log.clear()  # With DEBUG, it holds every query.
    with _logging_failure(f"database {connection.alias!r}"):
        if connection.in_atomic_block:
            # Closed inside a block that never ends, it would refuse every later job's queries.
            log.error("a job left a transaction open on %r; it is rolled back", connection.alias)
            del connections[connection.alias]
            connection.close()
        elif may_keep:
            connection.close_if_unusable_or_obsolete()
        else:
            connection.close()


@contextlib.contextmanager
def _logging_failure(what: str) -> Iterator[None]:
    """An exception would fail a job whose work is done, and so run it again."""
    try:
        yield
    except Exception:
        log.exception("the connection to %s did not close cleanly", what)
