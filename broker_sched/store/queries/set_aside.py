"""The messages, jobs, runs, limits and schedules that failed, and wait for an operator."""

import hashlib
import time
from collections.abc import Collection, Sequence

import sqlalchemy as sa

from broker_sched.amqp.forwarding import pack_properties, unpack_properties
from broker_sched.model.job import identify
from broker_sched.model.masking import mask
from broker_sched.model.outcome import storable
from broker_sched.model.times import moment
from broker_sched.protocol.message import Message, routing_key_bytes
from broker_sched.protocol.requests import AsidePage, ListAside, SetAside
from broker_sched.store.schema import set_aside
from broker_sched.store.sql import BulkInsert, Connection, Row, columns, in_chunk, run_in_chunks

RECEIVED, UNSENT = "message", "unsent"
"""The kinds of a message that the tracker could not record, and one that the broker refused."""

_LONGEST_CAUSE = 500
_save = BulkInsert(
    set_aside,
    set_aside.c.keys()[1:],
    lambda insert: insert.on_conflict_do_update(
        index_elements=["id"], set_={"cause": insert.excluded.cause, "at": insert.excluded.at}
    ),
)
_LISTED = columns(set_aside, "seq", "id", "cause", "at")


def message_id(kind: str, message: Message) -> str:
    """An id that is the same each time that one message is set aside."""
    given_id = repr(message.properties.get("message_id")).encode()
    return f"{kind} {hashlib.sha256(given_id + message.body).hexdigest()[:16]}"


def add(connection: Connection, subject: str, cause: str) -> None:
    """Sets a subject aside, such as `run 17`, or updates its cause."""
    row = (subject, storable(cause, _LONGEST_CAUSE), time.time(), None, None, None, None)
    _save.run(connection, [row])


def add_message(connection: Connection, kind: str, message: Message, cause: str) -> None:
    job_id, task, _ = identify(message.body, message.properties.get("message_id"))
    if job_id and task:
        cause = f"job {job_id!r} of task {task!r}: {cause}"
    row = (
        message_id(kind, message),
        storable(cause, _LONGEST_CAUSE),
        time.time(),
        message.exchange,
        routing_key_bytes(message),
        pack_properties(message.properties),
        message.body,
    )
    _save.run(connection, [row])


def get(connection: Connection, its_id: str) -> Row | None:
    return connection.execute(set_aside.select().where(set_aside.c.id == its_id)).first()


def message_of(row: Row) -> Message:
    properties = vars(unpack_properties(row.properties))
    return Message(row.exchange, row.routing_key, row.body, properties)


def existing(connection: Connection, ids: Collection[str]) -> list[str]:
    query = sa.select(set_aside.c.id).where(in_chunk(set_aside.c.id))
    return [row.id for row in run_in_chunks(connection, query, ids)]


def all_ids(connection: Connection) -> Sequence[str]:
    return connection.scalars(sa.select(set_aside.c.id).order_by(set_aside.c.seq)).all()


def remove(connection: Connection, *ids: str) -> None:
    run_in_chunks(connection, set_aside.delete().where(in_chunk(set_aside.c.id)), ids)


def counts(connection: Connection) -> tuple[int, int]:
    """How many received messages are set aside, and how many other things."""
    is_received = set_aside.c.id.startswith(f"{RECEIVED} ")
    query = sa.select(sa.func.count().filter(is_received), sa.func.count().filter(~is_received))
    received, others = connection.execute(query).one()
    return received, others


def page(connection: Connection, wanted: ListAside) -> AsidePage:
    """A page of entries, newest first. It shows no body, since that may hold secrets."""
    query = sa.select(*_LISTED).order_by(set_aside.c.seq.desc()).limit(wanted.limit + 1)
    if wanted.cursor is not None:
        query = query.where(set_aside.c.seq < int(wanted.cursor))
    rows = connection.execute(query).all()
    entries = [SetAside(row.id, mask(row.cause), moment(row.at)) for row in rows[: wanted.limit]]
    return AsidePage(entries, str(rows[-2].seq) if len(rows) > wanted.limit else None)
