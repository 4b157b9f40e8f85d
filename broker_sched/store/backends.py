"""What differs between SQLite and PostgreSQL."""

from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import exc

from broker_sched.model.errors import ConfigError
from broker_sched.settings import Settings, state_folder
from broker_sched.store.sql import Connection

_EXPECTED = (
    "BROKER_SCHED_DATABASE_URL: expected sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME"
)


class Sqlite:
    is_shared = False

    _PRAGMAS = (
        "journal_mode = WAL",
        # The tracker acknowledges after a commit, so a commit has to outlive a power cut.
        "synchronous = FULL",
        "cache_size = -32768",
        "journal_size_limit = 67108864",
    )

    def __init__(self, path: Path) -> None:
        self.place = str(path)
        self.engine = sa.create_engine(
            sa.URL.create("sqlite", database=self.place), hide_parameters=True
        )
        sa.event.listen(self.engine, "connect", self._prepare)

    def begin_write(self, connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def begin_read(self, connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    def _prepare(self, connection: Any, _: object) -> None:
        connection.isolation_level = None  # The driver would begin too late, and never for DDL.
        for pragma in self._PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")


class Postgres:
    """One advisory lock makes writing transactions run one at a time, as they do on SQLite."""

    is_shared = True

    _LOCK = 0x53434844
    _FROZEN_AFTER = 5
    # The idle timeout does not cover a client that freezes in the middle of a pipeline.
    _END_FROZEN_HOLDER = f"""
        SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
        WHERE locktype = 'advisory' AND objid = {_LOCK} AND granted AND datname = current_database()
        AND wait_event_type = 'Client'
        AND state_change < clock_timestamp() - interval '{_FROZEN_AFTER} s'
    """
    _SESSION = (
        "idle_in_transaction_session_timeout = '30s'",
        "lock_timeout = '1s'",
        # Tables grow from nothing to millions of rows in a minute, long before they are analysed,
        # and every statement here has an index.
        "enable_seqscan = off",
        "enable_bitmapscan = off",
        "jit = off",
    )

    def __init__(self, url: sa.URL) -> None:
        self.place = url.set(password=None, query={}).render_as_string(hide_password=True)
        options = {"connect_timeout": "5", "tcp_user_timeout": "30000", "keepalives_idle": "10"}
        url = url.set(drivername="postgresql+psycopg", query={**options, **url.query})
        try:
            self.engine = sa.create_engine(url, hide_parameters=True)
        except ImportError:
            raise ConfigError("PostgreSQL needs broker-sched's `postgres` extra") from None
        sa.event.listen(self.engine, "connect", self._prepare)

    def begin_write(self, connection: Connection) -> None:
        """Waits for the lock, and ends the session of a holder that has frozen."""
        driver: Any = connection.connection.dbapi_connection
        while True:
            try:
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({self._LOCK})")
                return
            except exc.OperationalError as error:
                if getattr(error.orig, "sqlstate", None) != "55P03":  # The lock's timeout.
                    raise
            driver.rollback()
            connection.exec_driver_sql(self._END_FROZEN_HOLDER)
            driver.rollback()

    def begin_read(self, connection: Connection) -> None:
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def _prepare(self, connection: Any, _: object) -> None:
        connection.execute("; ".join(f"SET {setting}" for setting in self._SESSION))
        connection.commit()


def choose(settings: Settings) -> Sqlite | Postgres:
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
