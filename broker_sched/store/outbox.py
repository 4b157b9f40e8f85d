"""Messages that a transaction released, until the broker has confirmed them."""

from collections.abc import Sequence

import msgspec
import sqlalchemy as sa

from broker_sched.settings import MIB
from broker_sched.store.schema import outbox

_MOST_ROWS = 500
_MOST_BYTES = 8 * MIB


class Outgoing(msgspec.Struct, gc=False):
    exchange: str
    routing_key: bytes
    best_effort: bool
    properties: bytes
    """In AMQP's own encoding, which keeps whatever a publisher put there."""
    body: bytes


def add(connection: sa.Connection, messages: Sequence[Outgoing]) -> None:
    if messages:
        connection.execute(outbox.insert(), [msgspec.structs.asdict(m) for m in messages])


def oldest(connection: sa.Connection) -> dict[int, Outgoing]:
    batch, size = {}, 0
    with connection.execute(outbox.select().order_by(outbox.c.seq).limit(_MOST_ROWS)) as rows:
        for seq, *fields in rows:
            batch[seq] = Outgoing(*fields)
            if (size := size + len(batch[seq].body)) > _MOST_BYTES:
                break
    return batch


def remove(connection: sa.Connection, seqs: Sequence[int]) -> None:
    connection.execute(outbox.delete().where(outbox.c.seq.in_(seqs)))
