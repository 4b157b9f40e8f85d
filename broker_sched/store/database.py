"""Opening the database, and running transactions on it away from the event loop."""

import asyncio
import contextlib
import functools
import itertools
import logging
import queue
import secrets
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import alembic.command
import alembic.config
import alembic.util
from sqlalchemy import exc

from broker_sched.model.errors import ConfigError
from broker_sched.settings import Settings
from broker_sched.store import backends
from broker_sched.store.backends import Fault
from broker_sched.store.queries import facts
from broker_sched.store.sql import Connection, NeedsExclusive, cause_of

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("broker_sched.server")

_READERS = 2


class StoreUnavailable(Exception):
    """The database failed, through no fault of the data. Try again."""


class BadData(Exception):
    """The database will never take this."""


class _Conflict(StoreUnavailable):
    """Another transaction was in the way."""


_ERRORS = {Fault.OUTAGE: StoreUnavailable, Fault.CONFLICT: _Conflict, Fault.DATA: BadData}


class Database:
    def __init__(self, settings: Settings) -> None:
        self._backend = backends.choose(settings)
        self.place = self._backend.place
        self.is_shared = self._backend.is_shared
        self.number = 0
        """A random number, stored at the first start, that tells this database from any other."""
        self.failure: str | None = None
        """Why the latest writing transaction failed, if that was through no fault of its data."""
        self.seconds_of_slow_reads = 0.0
        self._namespace = settings.namespace
        self._engine = self._backend.engine
        self._writer = ThreadPoolExecutor(1, "broker-sched-store-writer")
        self._writes: queue.PriorityQueue[tuple[bool, int, Callable[[], None]]] = (
            queue.PriorityQueue()
        )
        self._arrivals = itertools.count()
        self._readers = ThreadPoolExecutor(_READERS, "broker-sched-store-reader")
        self._counter = ThreadPoolExecutor(1, "broker-sched-store-counter")

    async def open(self, timeout: float = 0) -> None:
        """Applies the migrations that are due. Waits `timeout` for a database that is starting."""
        try:
            await self._migrate_within(timeout if self.is_shared else 0)
            owner = await self.write_exclusively(facts.get_or_save, "namespace", self._namespace)
            number = str(secrets.randbits(30) + 1)
            self.number = int(await self.write_exclusively(facts.get_or_save, "number", number))
        except (StoreUnavailable, BadData) as error:
            raise ConfigError(f"cannot open the database {self.place}: {error}") from None
        except alembic.util.CommandError as error:
            raise ConfigError(
                f"the database {self.place} belongs to a newer version or another program ({error})"
            ) from None
        if owner != self._namespace:
            raise ConfigError(
                f"the database {self.place} holds the jobs of namespace {owner!r}, not "
                f"{self._namespace!r}: give each namespace its own BROKER_SCHED_DATABASE_URL"
            )

    async def write(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls `work` in a writing transaction, and returns once that is committed.

        Other servers may write meanwhile. `work` may be called twice: see `transact`.
        """
        return await self.start_write(lambda c: work(c, *args, **kwargs), is_exclusive=False)

    async def write_exclusively(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Like `write`, while no other server writes."""
        return await self.start_write(lambda c: work(c, *args, **kwargs), is_exclusive=True)

    def start_write(
        self, work: Callable[[Connection], T], *, is_exclusive: bool, is_urgent: bool = False
    ) -> asyncio.Future[T]:
        """Queues a writing transaction. An urgent one goes ahead of those that wait."""
        done: Future[T] = Future()

        def write() -> None:
            if done.set_running_or_notify_cancel():
                try:
                    done.set_result(self._write(work, is_exclusive))
                except BaseException as error:
                    done.set_exception(error)

        self._writes.put((not is_urgent, next(self._arrivals), write))
        self._writer.submit(lambda: self._writes.get()[-1]())
        return asyncio.wrap_future(done)

    async def read(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._read(self._readers, lambda c: work(c, *args, **kwargs))

    async def read_slowly(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Like `read`, on a thread of its own, so that a long query delays no request."""

        def timed(connection: Connection) -> T:
            began = time.monotonic()
            try:
                return work(connection, *args, **kwargs)
            finally:
                self.seconds_of_slow_reads += time.monotonic() - began

        return await self._read(self._counter, timed)

    def explain_delay(self) -> str:
        """Why a transaction has not been committed yet."""
        return (
            f"the database failed: {self.failure}"
            if self.failure
            else "the database is slow or locked"
        )

    async def close(self) -> None:
        for threads in (self._writer, self._readers, self._counter):
            await asyncio.to_thread(threads.shutdown, cancel_futures=True)
        self._engine.dispose()

    async def _migrate_within(self, seconds: float) -> None:
        deadline, pause = time.monotonic() + seconds, 0.1
        while True:
            try:
                return await self.write_exclusively(_migrate)
            except StoreUnavailable as error:
                if time.monotonic() > deadline or "authentication failed" in str(error):
                    raise
                log.warning("waiting for the database %s: %s", self.place, error)
            await asyncio.sleep(pause)
            pause = min(pause * 2, 3)

    def _write(self, work: Callable[[Connection], T], is_exclusive: bool) -> T:
        try:
            result = transact(self._backend, work, is_exclusive=is_exclusive)
        except StoreUnavailable as error:
            self.failure = str(error)
            raise
        self.failure = None
        return result

    async def _read(self, threads: ThreadPoolExecutor, work: Callable[[Connection], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            threads, _attempt, self._backend, self._backend.begin_read, work
        )


def transact(
    backend: backends.Backend, work: Callable[[Connection], T], *, is_exclusive: bool
) -> T:
    """Commits a writing transaction on this thread.

    One that runs beside others starts over as an exclusive one if it fails. That settles a
    deadlock, and two servers that insert the same row.
    """
    if not is_exclusive and backend.is_shared:
        with contextlib.suppress(NeedsExclusive, _Conflict, BadData):
            return _attempt(
                backend, functools.partial(backend.begin_write, is_exclusive=False), work
            )
    return _attempt(backend, backend.begin_write, work)


def _attempt(
    backend: backends.Backend, begin: Callable[[Connection], None], work: Callable[[Connection], T]
) -> T:
    """Runs one transaction, and turns the driver's errors into ours."""
    try:
        with backend.engine.begin() as connection:
            begin(connection)
            return work(connection)
    except exc.DBAPIError as error:
        raise _ERRORS[backend.fault_of(error)](cause_of(error)) from None
    except (exc.StatementError, UnicodeError, OverflowError) as error:
        raise BadData(type(error).__name__) from None


async def until_available(transaction: Callable[[], Awaitable[T]]) -> T:
    """Tries a transaction again for as long as the database is locked, full or away."""
    pause = 0.1
    while True:
        try:
            return await transaction()
        except StoreUnavailable as error:
            log.error("the database failed (%s); trying again in %g s", error, pause)
        await asyncio.sleep(pause)
        pause = min(pause * 2, 5)


def _migrate(connection: Connection) -> None:
    config = alembic.config.Config(attributes={"connection": connection})
    folder = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", folder.replace("%", "%%"))
    alembic.command.upgrade(config, "head")
