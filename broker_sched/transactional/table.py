"""The outbox table in the user's database, as a relay and the commands use it.

The database is not ours. So nothing here changes its settings, or holds a lock that the user's own
transactions could wait for while the broker is slow.
"""

import contextlib
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from broker_sched.model.errors import ConfigError
from broker_sched.store.sql import cause_of, ids_within
from broker_sched.transactional.inserting import TABLE

MOST_ROWS = 500

_EXPECTED = "DATABASE_URL: expected sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME"
_ASYNCPG_OPTIONS = ("prepared_statement_cache_size", "statement_cache_size", "async_fallback")
_SQLITE_POLL_SECONDS = 0.05
_POSTGRES_POLL_SECONDS = 1
"""A pooler passes no notification on, and none comes for the rows of a relay that has died."""

_INDEX = f"CREATE INDEX IF NOT EXISTS {TABLE}_waiting ON {TABLE} (seq) WHERE error IS NULL"
STATEMENTS = {
    "postgresql": [
        f"""CREATE TABLE IF NOT EXISTS {TABLE} (
    seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text NOT NULL DEFAULT gen_random_uuid()::text,
    job text NOT NULL,
    headers text,
    created_at double precision NOT NULL DEFAULT extract(epoch FROM clock_timestamp()),
    error text
)""",
        _INDEX,
        f"""CREATE OR REPLACE FUNCTION {TABLE}_notify() RETURNS trigger LANGUAGE plpgsql
AS $$ BEGIN NOTIFY {TABLE}; RETURN NULL; END $$""",
        f"DROP TRIGGER IF EXISTS notify ON {TABLE}",
        f"CREATE TRIGGER notify AFTER INSERT ON {TABLE} EXECUTE FUNCTION {TABLE}_notify()",
    ],
    "sqlite": [
        # AUTOINCREMENT, or a slow relay could delete a new row that has got an old row's number.
        f"""CREATE TABLE IF NOT EXISTS {TABLE} (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL DEFAULT (lower(hex(randomblob(16)))),
    job TEXT NOT NULL,
    headers TEXT,
    created_at REAL NOT NULL DEFAULT ((julianday('now') - 2440587.5) * 86400),
    error TEXT
)""",
        _INDEX,
    ],
}

_rows = sa.table(TABLE, *map(sa.column, ("seq", "id", "job", "headers", "created_at", "error")))
_is_waiting = _rows.c.error.is_(None)


class DatabaseFailed(Exception):
    """The user's database did not do as asked. It may later."""


class Row(NamedTuple):
    seq: int
    id: bytes
    job: bytes | None
    """None if it is too large to be read."""
    headers: bytes | None
    created_at: float | None
    """None if it is no number."""


class BadRow(NamedTuple):
    seq: int
    error: str


class Status(NamedTuple):
    waiting: int
    oldest_age: float | None
    set_aside: int
    first_set_aside: list[BadRow]


class HeldRows:
    """Some waiting rows. On PostgreSQL no other relay gets them until the block ends."""

    def __init__(self, connection: sa.Connection, rows: list[Row]) -> None:
        self.rows = rows
        self._connection = connection

    def settle(self, sent: Collection[int], bad: Mapping[int, str]) -> None:
        """Deletes the rows that the broker has confirmed, and sets the bad ones aside."""
        if sent:
            self._connection.execute(_rows.delete().where(_rows.c.seq.in_(sent)))
        for seq, cause in bad.items():
            printable = cause.replace("\0", "\\x00")
            self._connection.execute(
                _rows.update().where(_rows.c.seq == seq).values(error=printable)
            )


class OutboxTable:
    def __init__(self, database_url: str) -> None:
        url = _read_url(database_url)
        self.kind = url.get_backend_name()
        self.place = url.set(drivername=self.kind, password=None, query={}).render_as_string()
        self._file = Path(str(url.database)) if self.kind == "sqlite" else None
        self._listener: Any = None
        try:
            self._engine = sa.create_engine(url, hide_parameters=True)
        except ImportError:
            raise ConfigError("PostgreSQL needs broker-sched's `postgres` extra") from None

    def close(self) -> None:
        self._stop_listening()
        self._engine.dispose()

    def create(self) -> None:
        with self._transaction() as connection:
            for statement in STATEMENTS[self.kind]:
                connection.exec_driver_sql(statement)

    def check(self) -> None:
        """Raises `ConfigError` if the table is missing, without making an SQLite file."""
        is_there = self._file is None or self._file.exists()
        if is_there:
            with self._transaction() as connection:
                is_there = sa.inspect(connection).has_table(TABLE)
        if not is_there:
            raise ConfigError(
                f"{self.place} has no table {TABLE}: make it with `broker-sched outbox create`"
            )

    @contextlib.contextmanager
    def hold(self, max_size: int, seconds: float) -> Iterator[HeldRows]:
        """Takes the oldest waiting rows, for up to `seconds`.

        It keeps no position in the table, so a row that commits after a later one is not skipped.
        """
        with self._transaction() as connection:
            if self.kind == "postgresql":  # A frozen relay must give its rows up.
                limit = f"idle_in_transaction_session_timeout = {int(seconds * 1000)}"
                connection.exec_driver_sql(f"SET LOCAL {limit}")
            size = self._size(_rows.c.job) + sa.func.coalesce(self._size(_rows.c.headers), 0)
            first = sa.select(_rows.c.seq, size).where(_is_waiting).order_by(_rows.c.seq)
            sizes = dict(
                connection.execute(first.limit(MOST_ROWS).with_for_update(skip_locked=True)).all()
            )
            chosen = ids_within(sizes.items())
            readable = [seq for seq in chosen if sizes[seq] <= max_size]
            texts = (self._bytes(_rows.c[name]) for name in ("id", "job", "headers"))
            query = sa.select(_rows.c.seq, *texts, self._created_at)
            rows = [Row(seq, b"", None, None, 0) for seq in set(chosen).difference(readable)]
            if readable:
                found = connection.execute(query.where(_rows.c.seq.in_(readable)))
                rows += map(Row._make, found)
            yield HeldRows(connection, sorted(rows))

    def wait_for_rows(self) -> None:
        """Returns when rows may have come since the last call."""
        if self.kind == "sqlite":
            time.sleep(_SQLITE_POLL_SECONDS)
            return
        try:
            if self._listener is None:  # It returns at once, for the rows that came until now.
                self._listener = self._engine.raw_connection()
                self._listener.driver_connection.autocommit = True
                self._listener.driver_connection.execute(f"LISTEN {TABLE}")
                return
            notifies = self._listener.driver_connection.notifies
            list(notifies(timeout=_POSTGRES_POLL_SECONDS, stop_after=1))
        except (sa.exc.DBAPIError, self._engine.dialect.loaded_dbapi.Error) as error:
            self._stop_listening()
            raise DatabaseFailed(cause_of(error)) from None

    def status(self, most_listed: int) -> Status:
        with self._transaction() as connection:
            waiting, oldest = connection.execute(
                sa.select(sa.func.count(), sa.func.min(self._created_at)).where(_is_waiting)
            ).one()
            count = sa.select(sa.func.count()).select_from(_rows).where(~_is_waiting)
            bad = sa.select(_rows.c.seq, _rows.c.error).where(~_is_waiting).order_by(_rows.c.seq)
            return Status(
                waiting=waiting,
                oldest_age=None if oldest is None else round(max(time.time() - oldest, 0), 3),
                set_aside=connection.scalar(count) or 0,
                first_set_aside=[BadRow(*r) for r in connection.execute(bad.limit(most_listed))],
            )

    @property
    def _created_at(self) -> sa.ColumnElement[Any]:
        column = _rows.c.created_at
        is_sqlite = self.kind == "sqlite"
        return sa.case((sa.func.typeof(column) == "real", column)) if is_sqlite else column

    def _bytes(self, text: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
        """SQLite stores whatever it is given, and would fail a whole query over bad UTF-8."""
        if self.kind == "sqlite":
            return sa.cast(text, sa.LargeBinary)
        return sa.func.convert_to(text, sa.literal_column("'UTF8'"))

    def _size(self, text: sa.ColumnElement[Any]) -> sa.ColumnElement[int]:
        is_sqlite = self.kind == "sqlite"
        return sa.func.length(self._bytes(text)) if is_sqlite else sa.func.octet_length(text)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        """On SQLite it takes no lock until its first write."""
        try:
            with self._engine.begin() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            raise DatabaseFailed(cause_of(error)) from None

    def _stop_listening(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.invalidate()


def _read_url(text: str) -> sa.URL:
    """Takes the URL that the user's program has, whichever driver that names."""
    try:
        url = sa.make_url(text.strip())
    except (sa.exc.ArgumentError, ValueError):
        raise ConfigError(_EXPECTED) from None
    kind = url.drivername.lower().partition("+")[0]
    if kind in ("postgresql", "postgres") and "@" not in f"{url.host}{url.database}":
        options = {"connect_timeout": "5", "tcp_user_timeout": "30000", "keepalives_idle": "10"}
        given = {
            "sslmode" if name == "ssl" else name: value  # That is asyncpg's word for it.
            for name, value in url.query.items()
            if name not in _ASYNCPG_OPTIONS
        }
        return url.set(drivername="postgresql+psycopg", query={**options, **given})
    if kind != "sqlite" or url.host or url.database in (None, "", ":memory:"):
        raise ConfigError(_EXPECTED)
    return url.set(drivername="sqlite")
