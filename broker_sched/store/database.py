"""Opening the database, and running transactions on it away from the event loop."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import alembic.command
import alembic.config
import alembic.util
import sqlalchemy as sa
from sqlalchemy import exc

from broker_sched.model.errors import ConfigError
from broker_sched.settings import Settings
from broker_sched.store import backends
from broker_sched.store.schema import facts
from broker_sched.store.sql import Connection, cause_of

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("broker_sched.server")

_READERS = 2


class StoreUnavailable(Exception):
    """The database failed, through no fault of the data. Try again."""


class BadData(Exception):
    """The database will never take this."""


class Database:
    def __init__(self, settings: Settings) -> None:
        self._backend = backends.choose(settings)
        self.place = self._backend.place
        self.is_shared = self._backend.is_shared
        self.number = 0
        """A random number, stored at the first start, that tells this database from any other."""
        self._namespace = settings.namespace
        self._engine = self._backend.engine
        self._writer = ThreadPoolExecutor(1, "broker-sched-store-writer")
        self._readers = ThreadPoolExecutor(_READERS, "broker-sched-store-reader")
        self._counter = ThreadPoolExecutor(1, "broker-sched-store-counter")

    async def open(self, timeout: float = 0) -> None:
        """Applies the migrations that are due. Waits `timeout` for a database that is starting."""
        try:
            await self._migrate_within(timeout if self.is_shared else 0)
            owner = await self.write(_fact, "namespace", self._namespace)
            self.number = int(await self.write(_fact, "number", str(secrets.randbits(30) + 1)))
        except StoreUnavailable as error:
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
        """Calls `work` in a writing transaction, and returns once that is committed."""
        return await self._run(
            self._writer, self._backend.begin_write, lambda c: work(c, *args, **kwargs)
        )

    async def read(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._run(
            self._readers, self._backend.begin_read, lambda c: work(c, *args, **kwargs)
        )

    async def read_slowly(self, work: Callable[[Connection], T]) -> T:
        """Like `read`, on a thread of its own, so that a long query delays no request."""
        return await self._run(self._counter, self._backend.begin_read, work)

    async def close(self) -> None:
        for threads in (self._writer, self._readers, self._counter):
            await asyncio.to_thread(threads.shutdown, cancel_futures=True)
        self._engine.dispose()

    async def _migrate_within(self, seconds: float) -> None:
        deadline, pause = time.monotonic() + seconds, 0.1
        while True:
            try:
                return await self.write(_migrate)
            except StoreUnavailable as error:
                if time.monotonic() > deadline or "authentication failed" in str(error):
                    raise
                log.warning("waiting for the database %s: %s", self.place, error)
            await asyncio.sleep(pause)
            pause = min(pause * 2, 3)

    async def _run(
        self,
        threads: ThreadPoolExecutor,
        begin: Callable[[Connection], None],
        work: Callable[[Connection], T],
    ) -> T:
        def transact() -> T:
            with _classified(), self._engine.begin() as connection:
                begin(connection)
                return work(connection)

        return await asyncio.get_running_loop().run_in_executor(threads, transact)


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


@contextlib.contextmanager
def _classified() -> Iterator[None]:
    """Turns the driver's errors into `BadData` or `StoreUnavailable`."""
    try:
        yield
    except exc.DBAPIError as error:
        is_too_large = str(getattr(error.orig, "sqlstate", "")).startswith("54")
        is_data = is_too_large or isinstance(error, exc.DataError | exc.IntegrityError)
        raise (BadData if is_data else StoreUnavailable)(cause_of(error)) from None
    except (exc.StatementError, UnicodeError, OverflowError) as error:
        raise BadData(type(error).__name__) from None


def _migrate(connection: Connection) -> None:
    config = alembic.config.Config(attributes={"connection": connection})
    folder = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", folder.replace("%", "%%"))
    alembic.command.upgrade(config, "head")


def _fact(connection: Connection, name: str, first: str) -> str:
    """The stored value of a fact. If there is none, `first` becomes it."""
    value = connection.scalar(sa.select(facts.c.value).where(facts.c.name == name))
    if value is None:
        connection.execute(facts.insert().values(name=name, value=first))
    return str(value or first)
