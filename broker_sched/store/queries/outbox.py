"""Messages that a transaction released, until the broker has confirmed them.

A server leases rows, publishes them outside any transaction, and then removes them. The messages
for a destination that refuses them wait apart, so that they hold up no others.
"""

import time
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from broker_sched.amqp.forwarding import pack_properties, unpack_properties
from broker_sched.protocol.message import Message, destination, routing_key_bytes
from broker_sched.settings import MIB
from broker_sched.store.schema import outbox
from broker_sched.store.sql import (
    BulkInsert,
    Connection,
    distinct_values,
    ids_within,
    in_chunk,
    run_in_chunks,
)

LEASE_SECONDS = 10
MOST_MESSAGES = 1000
MOST_BYTES = 4 * MIB

_insert = BulkInsert(outbox, outbox.c.keys()[1:])
_is_ready = outbox.c.refused_by.is_(None)
_is_free = outbox.c.leased_until <= sa.bindparam("lapsed_before")
_oldest = (
    sa.select(outbox.c.seq, sa.func.length(outbox.c.body))
    .where(_is_free)
    .order_by(outbox.c.seq)
    .limit(sa.bindparam("most"))
    .with_for_update(skip_locked=True)
)
_leased = outbox.select().where(outbox.c.lease == sa.bindparam("token")).order_by(outbox.c.seq)
_update_leased = outbox.update().where(in_chunk(outbox.c.lease))
_remove = outbox.delete().where(in_chunk(outbox.c.lease))


def add(connection: Connection, messages: Sequence[Message], lease: str | None) -> None:
    """Stores messages, already leased to this server unless `lease` is None."""
    _insert.run(connection, [_row(message, lease, refused_by=None) for message in messages])


def keep_refused(connection: Connection, leases: Collection[str], refused: list[Message]) -> None:
    """Ends these leases, and keeps only those of their messages that were refused."""
    remove(connection, leases)
    _insert.run(connection, [_row(message, None, destination(message)) for message in refused])


def _row(message: Message, lease: str | None, refused_by: str | None) -> tuple[Any, ...]:
    now = time.time()
    return (
        lease,
        now + LEASE_SECONDS if lease else 0.0,
        now,
        refused_by,
        message.exchange,
        routing_key_bytes(message),
        message.best_effort,
        pack_properties(message.properties),
        message.body,
    )


def has_unleased(connection: Connection, lapsed_before: float) -> bool:
    query = sa.select(outbox.c.seq).where(_is_ready, _is_free).order_by(outbox.c.seq).limit(1)
    return connection.scalar(query, {"lapsed_before": lapsed_before}) is not None


def refusing_destinations(connection: Connection) -> list[str]:
    return distinct_values(connection, outbox.c.refused_by)


def lease_oldest(
    connection: Connection,
    lease: str,
    *,
    lapsed_before: float,
    refused_by: str | None = None,
    most: int = MOST_MESSAGES,
) -> dict[int, Message]:
    """Leases the oldest messages that no server holds, and returns them by `seq`.

    It takes those that `refused_by` has refused, or else those that nobody has.
    """
    query = _oldest.where(_is_ready if refused_by is None else outbox.c.refused_by == refused_by)
    sizes = connection.execute(query, {"lapsed_before": lapsed_before, "most": most}).all()
    change = outbox.update().values(lease=lease, leased_until=time.time() + LEASE_SECONDS)
    run_in_chunks(connection, change.where(in_chunk(outbox.c.seq)), ids_within(sizes, MOST_BYTES))
    return {
        row.seq: Message(
            row.exchange,
            row.routing_key,
            row.body,
            vars(unpack_properties(row.properties)),
            row.best_effort,
        )
        for row in connection.execute(_leased, {"token": lease})
    }


def remove_except(connection: Connection, lease: str, kept: Collection[int]) -> None:
    """Ends a lease. The rows in `kept` stay in their place, for a later try."""
    change = outbox.update().values(lease=None, leased_until=0)
    run_in_chunks(connection, change.where(in_chunk(outbox.c.seq), outbox.c.lease == lease), kept)
    remove(connection, [lease])


def renew(connection: Connection, leases: Collection[str]) -> None:
    """With no lease it changes nothing, but still raises if the database takes no writes."""
    statement = _update_leased.values(leased_until=time.time() + LEASE_SECONDS)
    run_in_chunks(connection, statement, leases or [""])


def give_up(connection: Connection, leases: Collection[str]) -> None:
    """Lets any server send these messages."""
    run_in_chunks(connection, _update_leased.values(lease=None, leased_until=0), leases)


def end_leases_after(connection: Connection, moment: float) -> int:
    """Ends the leases that last beyond a time, and returns how many messages they had."""
    is_leased = outbox.c.lease > ""
    change = outbox.update().where(is_leased, outbox.c.leased_until > moment)
    return connection.execute(change.values(lease=None, leased_until=0)).rowcount


def remove(connection: Connection, leases: Collection[str]) -> None:
    run_in_chunks(connection, _remove, leases)


def has_unsent(connection: Connection, queue: str, made_before: float) -> bool:
    """Whether a job for this queue was released before that time, and is not confirmed yet."""
    is_old = sa.func.coalesce(outbox.c.made_at, 0) < made_before
    ready = sa.exists().where(_is_ready, is_old, outbox.c.routing_key == queue.encode())
    return bool(
        connection.scalar(sa.select(ready | sa.exists().where(outbox.c.refused_by == queue)))
    )
