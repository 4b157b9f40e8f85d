"""Jobs with a key, and the duplicates that wait for their results."""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from broker_sched.model.rank import PHASE_DEAD_LETTER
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

_holders = sa.select(*columns(jobs, "task", "key", "id", "properties")).where(
    in_chunk(jobs.c.key), jobs.c.key.is_not(None)
)
_add_aliases = BulkInsert(aliases, on_conflict=skip_existing)
_aliases_of = sa.select(aliases.c.id).where(in_chunk(aliases.c.job_id))
_add_addresses = BulkInsert(askers, on_conflict=skip_existing)
_addresses_of_ended = (
    sa.select(askers.c.address, *columns(jobs, "id", "state", "reason", "error", "result"))
    .join_from(askers, jobs, askers.c.job_id == jobs.c.id)
    .where(in_chunk(askers.c.job_id), jobs.c.phase >= PHASE_DEAD_LETTER)
)
_remove_addresses = askers.delete().where(in_chunk(askers.c.job_id))


def holders(connection: Connection, keys: Collection[str]) -> list[Row]:
    """The jobs of any task that have one of these keys."""
    return run_in_chunks(connection, _holders, keys)


def add_aliases(connection: Connection, pairs: Sequence[tuple[str, str]]) -> None:
    """Each pair is a duplicate's id, and the id of the job that holds its key."""
    _add_aliases.run(connection, pairs)


def aliases_of(connection: Connection, ids: Collection[str]) -> list[str]:
    return [row.id for row in run_in_chunks(connection, _aliases_of, ids)]


def add_reply_addresses(connection: Connection, pairs: Sequence[tuple[str, bytes]]) -> None:
    """Each pair is a job's id, and the packed `reply_to` of one of its duplicates."""
    _add_addresses.run(connection, pairs)


def take_reply_addresses_if_ended(connection: Connection, ids: Collection[str]) -> list[Row]:
    """Removes and returns the addresses, each with the outcome of its job."""
    rows = run_in_chunks(connection, _addresses_of_ended, ids)
    run_in_chunks(connection, _remove_addresses, {row.id for row in rows})
    return rows
