"""Opening the database, and running transactions on it away from the event loop."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import alembic.command
import alembic.config
import alembic.util
import sqlalchemy as sa
from sqlalchemy import exc

from broker_sched.model.errors import ConfigError
from broker_sched.settings import Settings, state_folder
from broker_sched.store.schema import facts

P = ParamSpec("P")
T = TypeVar("T")

_PRAGMAS = (
    "journal_mode = WAL",
    # The tracker acknowledges after a commit, so a commit has to outlive a power cut.
    "synchronous = FULL",
    "cache_size = -32768",
    "journal_size_limit = 67108864",
)
_READERS = 2


class StoreUnavailable(Exception):
    """The database failed, through no fault of the data. Try again."""


class BadData(Exception):
    """The database will never take this."""


class Database:
    def __init__(self, settings: Settings) -> None:
        url = _url(settings)
        self.place = str(url.database)
        self._namespace = settings.namespace
        self._engine = sa.create_engine(url, hide_parameters=True)
        sa.event.listen(self._engine, "connect", _prepare_sqlite)
        self._writer = ThreadPoolExecutor(1, "broker-sched-store-writer")
        self._readers = ThreadPoolExecutor(_READERS, "broker-sched-store-reader")

    async def open(self) -> None:
        """Applies the migrations that are due."""
        try:
            await self.write(_migrate)
            owner = await self.write(_claim, self._namespace)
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
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Returns once the transaction is committed."""
        return await self._run(self._writer, "BEGIN IMMEDIATE", lambda c: work(c, *args, **kwargs))

    async def read(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._run(self._readers, "BEGIN", lambda c: work(c, *args, **kwargs))

    async def close(self) -> None:
        for threads in (self._writer, self._readers):
            await asyncio.to_thread(threads.shutdown, cancel_futures=True)
        self._engine.dispose()

    async def _run(
        self, threads: ThreadPoolExecutor, begin: str, work: Callable[[sa.Connection], T]
    ) -> T:
        def transact() -> T:
            with _classified(), self._engine.begin() as connection:
                connection.exec_driver_sql(begin)
                return work(connection)

        return await asyncio.get_running_loop().run_in_executor(threads, transact)


@contextlib.contextmanager
def _classified() -> Iterator[None]:
    try:
        yield
    except (exc.DataError, exc.IntegrityError) as error:
        raise BadData(str(error.orig)) from None
    except exc.DBAPIError as error:
        raise StoreUnavailable(str(error.orig)) from None
    except (exc.StatementError, UnicodeError, OverflowError) as error:
        raise BadData(type(error).__name__) from None


def _url(settings: Settings) -> sa.URL:
    if settings.database_url is None:
        return sa.URL.create("sqlite", database=str(state_folder() / f"{settings.namespace}.db"))
    expected = "BROKER_SCHED_DATABASE_URL: expected sqlite:///PATH"
    try:
        url = sa.make_url(settings.database_url.get_secret_value())
    except (exc.ArgumentError, ValueError):
        raise ConfigError(expected) from None
    if url.drivername.lower() != "sqlite":
        raise ConfigError(f"{expected}; this version has no store for {url.drivername}")
    if url.host or url.database in (None, "", ":memory:"):
        raise ConfigError(f"{expected}, with three slashes and the path of a file")
    return sa.URL.create("sqlite", database=str(Path(str(url.database)).expanduser().absolute()))


def _prepare_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None  # The driver would begin too late, and never for DDL.
    for pragma in _PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")


def _migrate(connection: sa.Connection) -> None:
    config = alembic.config.Config(attributes={"connection": connection})
    folder = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", folder.replace("%", "%%"))
    alembic.command.upgrade(config, "head")


def _claim(connection: sa.Connection, namespace: str) -> str:
    owner = connection.scalar(sa.select(facts.c.value).where(facts.c.name == "namespace"))
    if owner is None:
        connection.execute(facts.insert().values(name="namespace", value=namespace))
    return str(owner or namespace)
