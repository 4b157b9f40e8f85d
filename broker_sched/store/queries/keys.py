"""Jobs with a key, and the duplicates that wait for their results."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from broker_sched.model.states import UNFINISHED_STATES
from broker_sched.store.queries.jobs import HAS_ENDED
from broker_sched.store.rows import PendingJob
from broker_sched.store.schema import aliases, askers, jobs, key_holds
from broker_sched.store.sql import (
    BulkInsert,
    Connection,
    Row,
    columns,
    in_chunk,
    overwrite,
    run_in_chunks,
    skip_existing,
    state_in,
    unindexed,
)


class Hold(NamedTuple):
    """A row of `key_holds`, without its spare."""

    job_id: str
    task: str
    key: str
    until: int
    latest_at: float
    latest_id: str


class Spare(NamedTuple):
    holder_id: str
    until: int
    heard_at: float
    job: PendingJob


_holders = (
    sa.select(*columns(jobs, "task", "key", "id", "properties", "state", "submitted_at"))
    .add_columns(*columns(jobs, "generation", "attempt", "phase", "started_at", "expires_at"))
    .add_columns(jobs.c.suspension)
    .where(in_chunk(jobs.c.key), jobs.c.key.is_not(None))
    .order_by(jobs.c.key)
    .with_for_update()
)
_free = jobs.update().where(in_chunk(jobs.c.id)).values(key=None)
_holds = sa.select(*columns(key_holds, *Hold._fields)).where(in_chunk(key_holds.c.job_id))
_save_holds = BulkInsert(key_holds, Hold._fields, overwrite("until", "latest_at", "latest_id"))
_has_spare = in_chunk(key_holds.c.job_id) & key_holds.c.spare_heard_at.is_not(None)
_spares = key_holds.select().where(_has_spare)
_drop_spares = key_holds.update().where(_has_spare).values(spare_heard_at=None, spare=None)
_save_spare = key_holds.update().where(
    key_holds.c.job_id == sa.bindparam("holder"),
    # Another server may have heard of a later one while this one waited for the holder's lock.
    sa.func.coalesce(key_holds.c.spare_heard_at, 0) <= sa.bindparam("now"),
)
_read_spare = msgspec.msgpack.Decoder(PendingJob).decode
_aliases = aliases.select().where(in_chunk(aliases.c.id))
_add_aliases = BulkInsert(aliases, on_conflict=skip_existing)
_add_addresses = BulkInsert(askers, on_conflict=skip_existing)
_with_addresses = sa.select(askers.c.job_id).distinct().where(in_chunk(askers.c.job_id))
_outcome = sa.select(*columns(jobs, "id", "state", "reason", "error", "result")).where(
    jobs.c.id == sa.bindparam("job"), HAS_ENDED
)


def holders(connection: Connection, keys: Collection[str]) -> list[Row]:
    """Locks and returns the jobs of any task that have one of these keys."""
    return run_in_chunks(connection, _holders, keys)


def free(connection: Connection, ids: Collection[str]) -> None:
    """Takes these jobs' keys out of the unique index. Their holds still have them."""
    run_in_chunks(connection, _free, ids)


def holds(connection: Connection, ids: Collection[str]) -> dict[str, Hold]:
    return {row.job_id: Hold(*row) for row in run_in_chunks(connection, _holds, ids)}


def save_holds(connection: Connection, changed: Sequence[Hold]) -> None:
    _save_holds.run(connection, changed)


def ids_with(key: str) -> sa.CompoundSelect[str]:
    """A query for the jobs that have a key, or have had it."""
    holding = jobs.alias("holding")
    return sa.union_all(
        sa.select(holding.c.id).where(holding.c.key == key),
        sa.select(key_holds.c.job_id).where(key_holds.c.key == key),
    )


def has_unfinished_former_holders(connection: Connection, task: str, key: str) -> bool:
    query = sa.select(jobs.c.id).join(key_holds, key_holds.c.job_id == jobs.c.id)
    is_unfinished = state_in(unindexed(jobs.c.state), UNFINISHED_STATES)
    of_key = key_holds.c.key == key, key_holds.c.task == task, jobs.c.key.is_(None)
    return connection.scalar(query.where(*of_key, is_unfinished).limit(1)) is not None


def save_spares(connection: Connection, by_holder: dict[str, PendingJob], now: float) -> None:
    rows = [
        {"holder": holder_id, "now": now, "spare": msgspec.msgpack.encode(job)}
        for holder_id, job in by_holder.items()
    ]
    if rows:
        connection.execute(_save_spare.values(spare_heard_at=sa.bindparam("now")), rows)


def spares(connection: Connection, holder_ids: Collection[str]) -> list[Spare]:
    return [
        Spare(row.job_id, row.until, row.spare_heard_at, _read_spare(row.spare))
        for row in run_in_chunks(connection, _spares, holder_ids)
    ]


def drop_spares(connection: Connection, holder_ids: Collection[str]) -> None:
    run_in_chunks(connection, _drop_spares, holder_ids)


def aliases_of(connection: Connection, ids: Collection[str]) -> list[Row]:
    """The rows of those of the ids that are duplicates."""
    return run_in_chunks(connection, _aliases, ids)


def holders_of(connection: Connection, ids: Collection[str]) -> set[str]:
    """The ids of the jobs to which the duplicates among these ids lead."""
    return {row.job_id for row in aliases_of(connection, ids)}


def add_aliases(connection: Connection, rows: Sequence[tuple[str, str, float | None]]) -> None:
    """Each has a duplicate's id, its holder's id, and when it was heard of if it is unsure."""
    _add_aliases.run(connection, rows)


def unlink(connection: Connection, spare: Spare, address: bytes | None) -> None:
    """Makes a spare's id and its reply address lead to its holder no more."""
    connection.execute(aliases.delete().where(aliases.c.id == spare.job.id))
    of_spare = askers.c.job_id == spare.holder_id, askers.c.address == address
    connection.execute(askers.delete().where(*of_spare))


def move_duplicates(connection: Connection, holder_id: str, since: float, to_id: str) -> None:
    """Makes the unsure duplicates that were heard of from then on lead to another job."""
    is_late = aliases.c.job_id == holder_id, aliases.c.heard_at >= since
    connection.execute(aliases.update().where(*is_late).values(job_id=to_id))
    is_late = askers.c.job_id == holder_id, askers.c.heard_at >= since
    moved = connection.execute(askers.delete().where(*is_late).returning(askers))
    add_reply_addresses(connection, [(to_id, row.address, row.heard_at) for row in moved.all()])


def with_reply_addresses(connection: Connection, ids: Collection[str]) -> list[str]:
    """Those of the jobs for whose end a duplicate waits."""
    return [row.job_id for row in run_in_chunks(connection, _with_addresses, ids)]


def add_reply_addresses(
    connection: Connection, rows: Sequence[tuple[str, bytes, float | None]]
) -> None:
    """Each has a job's id, a duplicate's packed `reply_to`, and the time as for an alias."""
    _add_addresses.run(connection, rows)


def outcome_if_ended(connection: Connection, job_id: str) -> Row | None:
    return connection.execute(_outcome, {"job": job_id}).first()


def take_reply_addresses(connection: Connection, job_id: str, most: int) -> Sequence[bytes]:
    """Removes and returns some of the addresses at which a job's duplicates wait."""
    of_job = askers.c.job_id == job_id
    some = sa.select(askers.c.address).where(of_job).limit(most).scalar_subquery()
    statement = askers.delete().where(of_job, askers.c.address.in_(some))
    return connection.scalars(statement.returning(askers.c.address)).all()
