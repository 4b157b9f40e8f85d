"""Limits by their names, as an operator sees and changes them."""

import collections
from collections.abc import Collection
from typing import Any, NamedTuple

import sqlalchemy as sa

from broker_sched.model.limits import CONCURRENCY, RATE, Limit, Permit, name_in, read_permits
from broker_sched.store.schema import changed_limits, jobs, lines, slots
from broker_sched.store.sql import BulkInsert, Condition, Connection, in_chunk, run_in_chunks

MOST_HOLDERS = 20

_changes = changed_limits.select().where(in_chunk(changed_limits.c.name))
_save = BulkInsert(
    changed_limits,
    on_conflict=lambda insert: insert.on_conflict_do_update(
        index_elements=["name"],
        set_={
            name: sa.func.coalesce(insert.excluded[name], changed_limits.c[name])
            for name in (CONCURRENCY, RATE)
        },
    ),
)


def changes(connection: Connection, names: Collection[str] | None = None) -> dict[str, Limit]:
    """What operators have set for these limits, or for all."""
    if names is None:
        rows = list(connection.execute(changed_limits.select()))
    else:
        rows = run_in_chunks(connection, _changes, names)
    return {row.name: Limit(row.name, rate=row.rate, concurrency=row.concurrency) for row in rows}


def save_change(connection: Connection, values: Limit) -> None:
    _save.run(connection, [(values.name, values.concurrency, values.rate)])


def remove_change(connection: Connection, name: str) -> None:
    connection.execute(changed_limits.delete().where(changed_limits.c.name == name))


def keys_in_use(connection: Connection, name: str, after: str, most: int) -> list[str]:
    """The limit's next keys at which jobs wait, or of which permits are held."""
    both = sa.union(
        *(
            sa.select(column.label("key")).where(column > after, _is_key_of(column, name))
            for column in (lines.c.blocked_on, slots.c.key)
        )
    )
    return list(connection.scalars(both.order_by("key").limit(most)))


def _is_key_of(column: sa.ColumnElement[Any], name: str) -> Condition:
    """Without LIKE, which on SQLite ignores the case of letters."""
    starts = [f"{kind} {name} " for kind in (CONCURRENCY, RATE)]
    return sa.or_(*(sa.func.substr(column + " ", 1, len(each)) == each for each in starts))


def set_period(connection: Connection, key: str, period: float) -> int:
    """Gives the held permits of a rate another period, and returns how many had a different one."""
    statement = slots.update().where(slots.c.key == key, slots.c.period != period)
    values = {"period": period, "frees_at": slots.c.frees_at - slots.c.period + period}
    return connection.execute(statement.values(values)).rowcount


class Use(NamedTuple):
    """How the limits are being used, each by its name."""

    holders: dict[str, set[str]]
    waiting: collections.Counter[str]
    needed: dict[str, dict[str, Permit]]
    """By kind, a permit that some waiting job needs. It shows what that job's code declares."""


def use(connection: Connection) -> Use:
    found = Use(collections.defaultdict(set), collections.Counter(), collections.defaultdict(dict))
    for key, job_id in connection.execute(sa.select(slots.c.key, slots.c.job_id)):
        found.holders[name_in(key)].add(job_id)
    count = sa.select(sa.func.count()).where(jobs.c.blocked_on == lines.c.name).scalar_subquery()
    for key, needs, waiting in connection.execute(
        sa.select(lines.c.blocked_on, lines.c.needs, count)
    ):
        found.waiting[name_in(key)] += waiting
        for permit in read_permits(needs):
            found.needed[name_in(permit.key)][RATE if permit.period else CONCURRENCY] = permit
    return found
