"""What differs between SQLite and PostgreSQL."""

import enum
import sqlite3
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import exc

from broker_sched.model.errors import ConfigError
from broker_sched.settings import Settings, state_folder
from broker_sched.store.prepared import on_driver
from broker_sched.store.sql import IS_EXCLUSIVE, Connection

_EXPECTED = (
    "BROKER_SCHED_DATABASE_URL: expected sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME"
)


class Fault(enum.Enum):
    """Why a statement failed."""

    OUTAGE = enum.auto()
    """Nothing works until the database is back or mended, whatever the data."""
    CONFLICT = enum.auto()
    """Another server's transaction was in the way."""
    DATA = enum.auto()
    """This statement will always fail with these values."""


class Sqlite:
    is_shared = False

    _OLDEST = (3, 35)
    _PRAGMAS = (
        "journal_mode = WAL",
        # The tracker acknowledges after a commit, so a commit has to outlive a power cut.
        "synchronous = FULL",
        "temp_store = MEMORY",  # What a savepoint keeps, to undo a slice.
        "cache_size = -32768",
        "journal_size_limit = 67108864",
    )
    _DATA_ERRORS = (sqlite3.IntegrityError, sqlite3.DataError)

    def __init__(self, path: Path) -> None:
        if sqlite3.sqlite_version_info < self._OLDEST:
            raise ConfigError(
                f"this Python has SQLite {'.'.join(map(str, sqlite3.sqlite_version_info))}, and "
                "the server needs 3.35 or newer: use a newer Python, or PostgreSQL"
            )
        self.place = str(path)
        self.engine = sa.create_engine(
            sa.URL.create("sqlite", database=self.place), hide_parameters=True
        )
        sa.event.listen(self.engine, "connect", self._prepare)

    def begin_write(self, connection: Connection, *, is_exclusive: bool = True) -> None:
        """SQLite has one writer, so every writing transaction is exclusive."""
        on_driver(connection, "BEGIN IMMEDIATE")
        connection.info[IS_EXCLUSIVE] = True

    def begin_read(self, connection: Connection) -> None:
        on_driver(connection, "BEGIN")

    @classmethod
    def fault_of(cls, error: exc.DBAPIError) -> Fault:
        is_overflow = "overflow" in str(error.orig)
        return (
            Fault.DATA if isinstance(error.orig, cls._DATA_ERRORS) or is_overflow else Fault.OUTAGE
        )

    def _prepare(self, connection: Any, _: object) -> None:
        connection.isolation_level = None  # The driver would begin too late, and never for DDL.
        for pragma in self._PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")


class Postgres:
    """Every writing transaction takes one advisory lock, either shared or exclusively.

    Nothing is set for a whole session, since a pooler may give each transaction another one.
    """

    is_shared = True

    _LOCK = 0x53434844
    _FROZEN_AFTER = 5
    # The idle timeout does not cover a client that freezes in the middle of a pipeline.
    _END_FROZEN_HOLDERS = f"""
        SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
        WHERE locktype = 'advisory' AND classid = 0 AND objid = {_LOCK} AND granted
        AND datname = current_database() AND wait_event_type = 'Client'
        AND state_change < clock_timestamp() - interval '{_FROZEN_AFTER} s'
    """
    _SETTINGS = (
        "SET LOCAL idle_in_transaction_session_timeout = '30s';"
        "SET LOCAL lock_timeout = '1s';"
        # Tables grow from nothing to millions of rows in a minute, long before they are analysed,
        # and every statement here has an index.
        "SET LOCAL enable_seqscan = off;"
        "SET LOCAL enable_bitmapscan = off;"
        "SET LOCAL jit = off;"
    )
    # A search needs a plan for its values: one that suits a common state reads the whole table for
    # a rare one. The shared writes search nothing, and would only pay for the planning.
    _PLAN_ANEW = "SET LOCAL plan_cache_mode = force_custom_plan;"
    _LOCK_TIMEOUT, _READ_ONLY = "55P03", "25006"
    _CONFLICTS = ("40", _LOCK_TIMEOUT)
    # Connection, transaction state, login, database, resources, object state, operator, system;
    # then a missing privilege, table or column.
    _OUTAGES = ("08", "25", "28", "3D", "53", "55", "57", "58", "42501", "42P01", "42703")

    def __init__(self, url: sa.URL) -> None:
        self.place = url.set(password=None, query={}).render_as_string(hide_password=True)
        options = {"connect_timeout": "5", "tcp_user_timeout": "30000", "keepalives_idle": "10"}
        hosts = url.normalized_query.get("host", ())
        if len(hosts) > 1 or any("," in host for host in hosts):
            options["target_session_attrs"] = "read-write"
        url = url.set(drivername="postgresql+psycopg", query={**options, **url.query})
        try:
            self.engine = sa.create_engine(url, hide_parameters=True)
        except ImportError:
            raise ConfigError("PostgreSQL needs broker-sched's `postgres` extra") from None
        sa.event.listen(self.engine, "connect", self._prepare)
        sa.event.listen(self.engine, "handle_error", self._reconnect_if_read_only)

    def begin_write(self, connection: Connection, *, is_exclusive: bool = True) -> None:
        """Waits for the lock, and ends the session of a holder that has frozen."""
        driver: Any = connection.connection.dbapi_connection
        function = "pg_advisory_xact_lock" if is_exclusive else "pg_advisory_xact_lock_shared"
        isolation = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"
        settings = self._SETTINGS + (self._PLAN_ANEW if is_exclusive else "")
        connection.info[IS_EXCLUSIVE] = is_exclusive
        while True:
            try:
                connection.exec_driver_sql(
                    f"{isolation} {settings} SELECT {function}({self._LOCK})"
                )
                return
            except exc.OperationalError as error:
                if _sqlstate(error.orig) != self._LOCK_TIMEOUT:
                    raise
            driver.rollback()
            connection.exec_driver_sql(self._END_FROZEN_HOLDERS)
            driver.rollback()

    def begin_read(self, connection: Connection) -> None:
        isolation = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY;"
        connection.exec_driver_sql(f"{isolation} {self._SETTINGS} {self._PLAN_ANEW}")

    @classmethod
    def fault_of(cls, error: exc.DBAPIError) -> Fault:
        state = _sqlstate(error.orig)
        if state.startswith(cls._CONFLICTS):
            return Fault.CONFLICT
        if state.startswith(cls._OUTAGES):
            return Fault.OUTAGE
        is_lost = not state and isinstance(error, exc.OperationalError | exc.InterfaceError)
        return Fault.OUTAGE if is_lost else Fault.DATA

    def _prepare(self, connection: Any, _: object) -> None:
        """Turns prepared statements off behind a pooler, which reports a made-up process id."""
        (pid,) = connection.execute("SELECT pg_backend_pid()").fetchone()
        connection.commit()
        if pid != connection.info.backend_pid:
            connection.prepare_threshold = None

    def _reconnect_if_read_only(self, context: Any) -> None:
        """After a failover, the pool's sessions may still lead to the former primary."""
        if _sqlstate(context.original_exception) == self._READ_ONLY:
            context.is_disconnect = True


def _sqlstate(error: object) -> str:
    return getattr(error, "sqlstate", None) or ""


Backend = Sqlite | Postgres


def is_about_the_data(connection: Connection, error: exc.DBAPIError) -> bool:
    """Whether a statement failed because of its values, and would always do so."""
    backend = Sqlite if connection.dialect.name == "sqlite" else Postgres
    return backend.fault_of(error) is Fault.DATA


def choose(settings: Settings) -> Backend:
    """The backend that `database_url` names. The default is an SQLite file in this folder."""
    if settings.database_url is None:
        return Sqlite(state_folder() / f"{settings.namespace}.db")
    try:
        url = sa.make_url(settings.database_url.get_secret_value())
    except (exc.ArgumentError, ValueError):
        raise ConfigError(_EXPECTED) from None
    kind = url.drivername.lower().partition("+")[0]
    if kind in ("postgresql", "postgres"):
        if "@" in f"{url.host}{url.database}":
            raise ConfigError(f"{_EXPECTED}; percent-encode any of '/?#@' in the password")
        return Postgres(url)
    if kind != "sqlite":
        raise ConfigError(f"{_EXPECTED}; there is no store for {kind}")
    if url.host or url.database in (None, "", ":memory:"):
        raise ConfigError(f"{_EXPECTED}; SQLite takes three slashes and the path of a file")
    return Sqlite(Path(str(url.database)).expanduser().absolute())
