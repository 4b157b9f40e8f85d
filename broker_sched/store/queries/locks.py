"""Locks on subjects, such as a run or a limit, for transactions that run side by side.

Nobody waits for such a lock, so they cannot deadlock, and a busy subject holds up no other.
"""

from collections.abc import Collection

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from broker_sched.store.sql import IS_EXCLUSIVE, Condition, Connection


def takes_lock(subject: sa.ColumnElement[str]) -> Condition:
    """A condition that locks the subject if it is free, and says whether it was."""
    return sa.func.pg_try_advisory_xact_lock(sa.func.hashtextextended(subject, 0), type_=sa.Boolean)


_given = sa.func.unnest(sa.bindparam("names", type_=ARRAY(sa.Text))).column_valued("name")
_try_to_lock = sa.select(_given).where(takes_lock(_given))


def is_exclusive(connection: Connection) -> bool:
    """Whether no other transaction writes meanwhile, so that this one needs no further lock."""
    return bool(connection.info[IS_EXCLUSIVE])


def try_to_lock(connection: Connection, subjects: Collection[str]) -> set[str]:
    """Locks the subjects that are free until the transaction ends, and returns those."""
    return set(connection.scalars(_try_to_lock, {"names": list(subjects)}))
