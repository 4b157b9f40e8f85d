"""Messages that a transaction released, until the broker has confirmed them.

A server leases rows, publishes them outside any transaction, and then removes them.
"""

import time
from collections.abc import Collection, Sequence

import sqlalchemy as sa

from broker_sched.amqp.forwarding import pack_properties, unpack_properties
from broker_sched.protocol.message import Message
from broker_sched.settings import MIB
from broker_sched.store.schema import outbox
from broker_sched.store.sql import BulkInsert, Connection, in_chunk, run_in_chunks

LEASE_SECONDS = 10
MOST_MESSAGES = 1000
_MOST_BYTES = 8 * MIB

_insert = BulkInsert(outbox, outbox.c.keys()[1:])
_is_unleased = outbox.c.leased_until < sa.bindparam("now")
_oldest = sa.select(outbox.c.seq, sa.func.length(outbox.c.body)).where(_is_unleased)
_oldest = _oldest.order_by(outbox.c.seq).limit(MOST_MESSAGES)
_leased = outbox.select().where(outbox.c.lease == sa.bindparam("token")).order_by(outbox.c.seq)
_remove = outbox.delete().where(in_chunk(outbox.c.lease))


def add(connection: Connection, messages: Sequence[Message], lease: str | None) -> None:
    """Stores messages, already leased to this server unless `lease` is None."""
    until = time.time() + LEASE_SECONDS if lease else 0.0
    rows = [
        (
            lease,
            until,
            m.exchange,
            _bytes(m.routing_key),
            m.best_effort,
            pack_properties(m.properties),
            m.body,
        )
        for m in messages
    ]
    _insert.run(connection, rows)


def has_unleased(connection: Connection) -> bool:
    query = sa.select(outbox.c.seq).where(_is_unleased).limit(1)
    return connection.scalar(query, {"now": time.time()}) is not None


def lease_oldest(connection: Connection, lease: str) -> list[Message]:
    """Leases a batch of the oldest messages that no server holds, and returns them."""
    seqs, total = [], 0
    for seq, size in connection.execute(_oldest, {"now": time.time()}).all():
        seqs.append(seq)
        if (total := total + size) > _MOST_BYTES:
            break
    until = time.time() + LEASE_SECONDS
    run_in_chunks(
        connection,
        outbox.update().where(in_chunk(outbox.c.seq)).values(lease=lease, leased_until=until),
        seqs,
    )
    return [
        Message(
            r.exchange, r.routing_key, r.body, vars(unpack_properties(r.properties)), r.best_effort
        )
        for r in connection.execute(_leased, {"token": lease})
    ]


def renew(connection: Connection, leases: Collection[str], seconds: float) -> None:
    statement = outbox.update().where(in_chunk(outbox.c.lease))
    run_in_chunks(connection, statement.values(leased_until=time.time() + seconds), leases)


def end_all_leases(connection: Connection) -> None:
    connection.execute(outbox.update().values(leased_until=0))


def remove(connection: Connection, leases: Collection[str]) -> None:
    run_in_chunks(connection, _remove, leases)


def _bytes(key: str | bytes) -> bytes:
    return key.encode() if isinstance(key, str) else key
