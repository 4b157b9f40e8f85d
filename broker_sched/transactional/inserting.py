"""Writes a job into the user's outbox table, on whatever connection their transaction is."""

import contextlib
import inspect
import sqlite3
from collections.abc import Iterator
from typing import Any

from broker_sched.model import codec
from broker_sched.model.errors import ConfigError
from broker_sched.protocol.headers import SUBMITTED
from broker_sched.protocol.message import Message

TABLE = "broker_sched_outbox"

_INSERT = f"INSERT INTO {TABLE} (job, headers) VALUES ({{}}, {{}})"


def insert(connection: Any, message: Message) -> None:
    refuse_engine(connection)
    if _is_async(connection):
        raise ConfigError("that connection is async: use `await app.submit_in_async(...)`")
    with _naming_a_missing_table():
        if _is_sqlalchemy(connection):
            connection.execute(*_for_sqlalchemy(message))
        else:
            with contextlib.closing(_cursor_of(connection)) as cursor:
                cursor.execute(*_for_driver(message, isinstance(connection, sqlite3.Connection)))


async def insert_async(connection: Any, message: Message) -> None:
    refuse_engine(connection)
    if not _is_async(connection):
        raise ConfigError("that is no async connection or session: use `app.submit_in(...)`")
    with _naming_a_missing_table():
        if _is_sqlalchemy(connection):
            await connection.execute(*_for_sqlalchemy(message))
        else:
            async with _cursor_of(connection) as cursor:
                await cursor.execute(*_for_driver(message, is_sqlite=False))


def refuse_engine(connection: Any) -> None:
    if _is_sqlalchemy(connection) and not hasattr(connection, "execute"):
        raise ConfigError(
            "submit_in takes the session or connection of your transaction, "
            f"not {type(connection).__name__}"
        )


def _is_async(connection: Any) -> bool:
    """Asks the base classes too, since one like SQLModel's session wraps `execute` in a `def`."""
    return any(
        inspect.iscoroutinefunction(getattr(each, "execute", None))
        for each in (connection, *type(connection).__mro__)
    )


def _is_sqlalchemy(connection: Any) -> bool:
    return any(kind.__module__.startswith("sqlalchemy.") for kind in type(connection).__mro__)


def _cursor_of(connection: Any) -> Any:
    if not hasattr(connection, "cursor"):
        raise ConfigError(
            "submit_in takes the session or connection of your transaction, from SQLAlchemy, "
            f"psycopg, sqlite3 or Django, not {type(connection).__name__}"
        )
    return connection.cursor()


def _for_sqlalchemy(message: Message) -> tuple[Any, dict[str, str | None]]:
    import sqlalchemy  # Only those who use it pay for it.

    job, headers = _values(message)
    return sqlalchemy.text(_INSERT.format(":job", ":headers")), {"job": job, "headers": headers}


def _for_driver(message: Message, is_sqlite: bool) -> tuple[str, tuple[str, str | None]]:
    mark = "?" if is_sqlite else "%s"
    return _INSERT.format(mark, mark), _values(message)


def _values(message: Message) -> tuple[str, str | None]:
    """The row has a time of its own, so that header is left out."""
    headers = {k: v for k, v in message.properties["headers"].items() if k != SUBMITTED}
    return message.body.decode(), codec.encode(headers).decode() if headers else None


@contextlib.contextmanager
def _naming_a_missing_table() -> Iterator[None]:
    """Leaves the driver's error as it is, since the caller's transaction must see it."""
    try:
        yield
    except Exception as error:
        cause = str(getattr(error, "orig", error))
        if TABLE in cause and ("no such table" in cause or "does not exist" in cause):
            error.add_note("Make the table with `broker-sched outbox create DATABASE_URL`.")
            if type(error).__module__.startswith("django."):
                error.add_note("With broker_sched_django installed, `manage.py migrate` makes it.")
        raise
