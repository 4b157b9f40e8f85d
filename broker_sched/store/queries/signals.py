"""The signals that were sent to durable functions. A journal is given by its `seq`."""

import sqlalchemy as sa

from broker_sched.store.queries.journals import remove_some
from broker_sched.store.schema import signals
from broker_sched.store.sql import Connection, Row

_of_journal = signals.c.journal == sa.bindparam("its_journal")
_is_pending = _of_journal & signals.c.payload.is_not(None)
_with_id = sa.select(signals.c.seq).where(_of_journal, signals.c.signal_id == sa.bindparam("id"))
_pending = sa.select(signals.c.name, sa.func.count()).where(_is_pending).group_by(signals.c.name)
_oldest = (
    signals.select()
    .where(_is_pending, signals.c.name == sa.bindparam("its_name"))
    .order_by(signals.c.seq)
    .limit(1)
)
_this = signals.c.seq == sa.bindparam("its_seq")
_remove = signals.delete().where(_this)
_empty = signals.update().where(_this).values(payload=None)


def add(
    connection: Connection,
    journal: int,
    name: str,
    signal_id: str | None,
    payload: bytes,
    at: float,
) -> None:
    values = {"journal": journal, "name": name, "signal_id": signal_id, "payload": payload}
    connection.execute(signals.insert(), values | {"at": at})


def has_id(connection: Connection, journal: int, signal_id: str) -> bool:
    return connection.scalar(_with_id, {"its_journal": journal, "id": signal_id}) is not None


def count_pending(connection: Connection, journal: int) -> dict[str, int]:
    """By name, how many signals no wait has taken."""
    return dict(connection.execute(_pending, {"its_journal": journal}).all())


def oldest_pending(connection: Connection, journal: int, name: str) -> Row | None:
    return connection.execute(_oldest, {"its_journal": journal, "its_name": name}).first()


def take(connection: Connection, signal: Row) -> None:
    connection.execute(_remove if signal.signal_id is None else _empty, {"its_seq": signal.seq})


def remove_some_taken_before(connection: Connection, journal: int, at: float, most: int) -> int:
    conditions = signals.c.journal == journal, signals.c.payload.is_(None), signals.c.at < at
    return remove_some(connection, signals, most, *conditions)
