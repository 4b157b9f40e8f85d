"""The stored rest of sliced work."""

from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from broker_sched.model.continuation import SUBJECT_TYPES, Continuation, Kind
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


def _between(lower: Any, upper: Any) -> sa.Select[Any]:
    return _subjects.where(continuations.c.subject > lower, continuations.c.subject < upper)


def _end_of(subject_type: str) -> str:
    """A text that sorts after all subjects of the type, even where the collation ignores spaces."""
    return subject_type[:-1] + chr(ord(subject_type[-1]) + 1)


_first_subject = _subjects.limit(1)
_first_of_each_type = sa.select(
    *(_between(each, _end_of(each)).limit(1).scalar_subquery() for each in SUBJECT_TYPES)
)
_rest = _between(sa.bindparam("type"), sa.bindparam("after"))
_next_subject, _next_free_subject = _rest.limit(1), _first_free(_rest)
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


def types_with_work(connection: Connection) -> set[str]:
    """The types of the subjects that have work left and are not set aside."""
    firsts = connection.execute(_first_of_each_type).one()
    return {each for each, first in zip(SUBJECT_TYPES, firsts, strict=True) if first}


def lock_next(connection: Connection, subject_type: str, after: str | None) -> str | None:
    """Locks the type's next subject that has work and is free, going in a circle from `after`."""
    query = _next_subject if locks.is_exclusive(connection) else _next_free_subject
    for start in filter(None, (after, _end_of(subject_type))):
        if found := connection.scalar(query, {"type": subject_type, "after": start}):
            return str(found)
    return None


def take_first(connection: Connection, subject: str) -> Continuation | None:
    """Removes and returns the oldest continuation of a subject, which the caller has locked."""
    if row := connection.execute(_take_first, {"its_subject": subject}).first():
        return Continuation(**row._asdict()).then(kind=Kind(row.kind))
    return None


def exists_for(subject: sa.ColumnElement[str] | str) -> Condition:
    return sa.exists().where(continuations.c.subject == subject)


def is_any_left(connection: Connection, subject: str) -> bool:
    return bool(connection.scalar(sa.select(exists_for(subject))))


def is_any_left_of_type(connection: Connection, subject_type: str) -> bool:
    """Whether work is left for any subject of a type, such as any limit, even one set aside."""
    is_of_type = continuations.c.subject.startswith(f"{subject_type} ")
    return bool(connection.scalar(sa.select(sa.exists().where(is_of_type))))


def remove_all(connection: Connection, subject: str) -> None:
    connection.execute(continuations.delete().where(_of_subject), {"its_subject": subject})
