"""Single values about the whole store, by name."""

import sqlalchemy as sa

from broker_sched.store.schema import facts
from broker_sched.store.sql import BulkInsert, Connection, overwrite

_save = BulkInsert(facts, on_conflict=overwrite("value"))


def get(connection: Connection, name: str) -> str | None:
    value: str | None = connection.scalar(sa.select(facts.c.value).where(facts.c.name == name))
    return value


def save(connection: Connection, name: str, value: str) -> None:
    _save.run(connection, [(name, value)])


def get_or_save(connection: Connection, name: str, first: str) -> str:
    """The stored value of a fact. If there is none, `first` becomes it."""
    if (value := get(connection, name)) is None:
        save(connection, name, first)
    return value or first
