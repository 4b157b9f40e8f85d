"""Jobs with a key, and the duplicates that wait for their results."""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from broker_sched.store.queries.jobs import HAS_ENDED
from broker_sched.store.schema import aliases, askers, jobs
from broker_sched.store.sql import (
    BulkInsert,
    Connection,
    Row,
    columns,
    in_chunk,
    run_in_chunks,
    skip_existing,
)

_holders = (
    sa.select(*columns(jobs, "task", "key", "id", "properties"))
    .where(in_chunk(jobs.c.key), jobs.c.key.is_not(None))
    .order_by(jobs.c.key)
    .with_for_update()
)
_add_aliases = BulkInsert(aliases, on_conflict=skip_existing)
_add_addresses = BulkInsert(askers, on_conflict=skip_existing)
_with_addresses = sa.select(askers.c.job_id).distinct().where(in_chunk(askers.c.job_id))
_outcome = sa.select(*columns(jobs, "id", "state", "reason", "error", "result")).where(
    jobs.c.id == sa.bindparam("job"), HAS_ENDED
)


def holders(connection: Connection, keys: Collection[str]) -> list[Row]:
    """Locks and returns the jobs of any task that have one of these keys."""
    return run_in_chunks(connection, _holders, keys)


def add_aliases(connection: Connection, pairs: Sequence[tuple[str, str]]) -> None:
    """Each pair is a duplicate's id, and the id of the job that holds its key."""
    _add_aliases.run(connection, pairs)


def with_reply_addresses(connection: Connection, ids: Collection[str]) -> list[str]:
    """Those of the jobs for whose end a duplicate waits."""
    return [row.job_id for row in run_in_chunks(connection, _with_addresses, ids)]


def add_reply_addresses(connection: Connection, pairs: Sequence[tuple[str, bytes]]) -> None:
    """Each pair is a job's id, and the packed `reply_to` of one of its duplicates."""
    _add_addresses.run(connection, pairs)


def outcome_if_ended(connection: Connection, job_id: str) -> Row | None:
    return connection.execute(_outcome, {"job": job_id}).first()


def take_reply_addresses(connection: Connection, job_id: str, most: int) -> Sequence[bytes]:
    """Removes and returns some of the addresses at which a job's duplicates wait."""
    of_job = askers.c.job_id == job_id
    some = sa.select(askers.c.address).where(of_job).limit(most).scalar_subquery()
    statement = askers.delete().where(of_job, askers.c.address.in_(some))
    return connection.scalars(statement.returning(askers.c.address)).all()
