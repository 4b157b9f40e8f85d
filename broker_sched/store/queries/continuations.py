"""The stored rest of sliced work."""

from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from broker_sched.model.continuation import Continuation, Kind
from broker_sched.store.queries import locks
from broker_sched.store.schema import continuations, set_aside
from broker_sched.store.sql import BulkInsert, Condition, Connection

_COLUMNS = Continuation.__struct_fields__
_add_in_place = BulkInsert(continuations, _COLUMNS)
_add_last = BulkInsert(continuations, _COLUMNS[1:])
_subjects = (
    sa.select(continuations.c.subject)
    .distinct()
    .where(~sa.exists().where(set_aside.c.id == continuations.c.subject))
    # Ids grow with time. Going upwards, a stream of new runs would keep the others from their turn.
    .order_by(continuations.c.subject.desc())
)


def _first_free(subjects: sa.Select[Any]) -> sa.Select[Any]:
    # With an offset, PostgreSQL keeps the subquery apart, and locks only the one that it returns.
    in_order = subjects.offset(0).subquery()
    return sa.select(in_order).where(locks.takes_lock(in_order.c.subject)).limit(1)


_rest = _subjects.where(continuations.c.subject < sa.bindparam("after"))
_first_subject, _next_subject = _subjects.limit(1), _rest.limit(1)
_first_free_subject, _next_free_subject = _first_free(_subjects), _first_free(_rest)
_of_subject = continuations.c.subject == sa.bindparam("its_subject")
_first = sa.select(sa.func.min(continuations.c.seq)).where(_of_subject).scalar_subquery()
_take_first = (
    continuations.delete().where(continuations.c.seq == _first).returning(*continuations.c)
)


def add(connection: Connection, left: Sequence[Continuation]) -> None:
    rows = [msgspec.structs.astuple(each.then(kind=str(each.kind))) for each in left]
    # Those that have a place go first, or SQLite could give that number to a new one.
    _add_in_place.run(connection, [row for row in rows if row[0] is not None])
    _add_last.run(connection, [row[1:] for row in rows if row[0] is None])


def has_work(connection: Connection) -> bool:
    """Whether any subject that is not set aside has work left."""
    return connection.scalar(_first_subject) is not None


def lock_next(connection: Connection, after: str) -> str | None:
    """Locks the next subject that has work left and is free, going in a circle from `after`."""
    if locks.is_exclusive(connection):
        following, first = _next_subject, _first_subject
    else:
        following, first = _next_free_subject, _first_free_subject
    found: str | None = connection.scalar(following, {"after": after}) if after else None
    return found or connection.scalar(first)


def take_first(connection: Connection, subject: str) -> Continuation | None:
    """Removes and returns the oldest continuation of a subject, which the caller has locked."""
    if row := connection.execute(_take_first, {"its_subject": subject}).first():
        return Continuation(**row._asdict()).then(kind=Kind(row.kind))
    return None


def exists_for(subject: sa.ColumnElement[str] | str) -> Condition:
    return sa.exists().where(continuations.c.subject == subject)


def is_any_left(connection: Connection, subject: str) -> bool:
    return bool(connection.scalar(sa.select(exists_for(subject))))


def is_any_left_of_kind(connection: Connection, kind: str) -> bool:
    """Whether work is left for any subject of a kind, such as any limit."""
    return bool(
        connection.scalar(
            sa.select(sa.exists().where(continuations.c.subject.startswith(f"{kind} ")))
        )
    )


def remove_all(connection: Connection, subject: str) -> None:
    connection.execute(continuations.delete().where(_of_subject), {"its_subject": subject})
