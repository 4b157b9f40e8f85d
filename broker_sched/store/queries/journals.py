"""The journals of durable functions: who holds each, and how far it is whole."""

from collections.abc import Collection
from typing import Any

import msgspec
import sqlalchemy as sa

from broker_sched.model.rank import Rank, phase_of_restart
from broker_sched.store.schema import jobs, journal_entries, journals, signals
from broker_sched.store.sql import (
    BulkInsert,
    Connection,
    in_chunk,
    overwrite,
    run_in_chunks,
    skip_existing,
)


class Journal(msgspec.Struct):
    """A row of `journals`."""

    seq: int
    job_id: str
    stretch: str | None = None
    generation: int = 0
    attempt: int = 0
    restarts: int = 0
    is_open: bool = False
    suspended_at: float | None = None
    first: int = 0
    length: int = 0
    cancelled_in: int = 0
    duplicate_at: float | None = None

    @property
    def rank(self) -> Rank:
        return Rank(self.generation, self.attempt, phase_of_restart(self.restarts))


_COLUMNS = Journal.__struct_fields__
_add = BulkInsert(journals, _COLUMNS[1:], skip_existing, lock_order="job_id")
_save = BulkInsert(journals, on_conflict=overwrite(*_COLUMNS[2:]))
_get = journals.select().where(in_chunk(journals.c.job_id))
_lock = _get.order_by(journals.c.job_id).with_for_update()
_started = (
    sa.select(jobs.c.id, jobs.c.generation)
    .join(journals, journals.c.job_id == jobs.c.id)
    .where(in_chunk(journals.c.job_id), journals.c.stretch.is_not(None))
)

IS_CLEANING_UP = sa.exists().where(
    journals.c.job_id == jobs.c.id, journals.c.cancelled_in >= jobs.c.generation
)
"""Whether a job is a durable function that was cancelled, and is left to end by itself."""


def find(connection: Connection, job_id: str) -> Journal | None:
    rows = run_in_chunks(connection, _get, [job_id])
    return Journal(*rows[0]) if rows else None


def lock(connection: Connection, job_ids: Collection[str]) -> dict[str, Journal]:
    return {row.job_id: Journal(*row) for row in run_in_chunks(connection, _lock, sorted(job_ids))}


def lock_or_add(connection: Connection, job_ids: Collection[str]) -> dict[str, Journal]:
    found = lock(connection, job_ids)
    missing = [job_id for job_id in job_ids if job_id not in found]
    _add.run(connection, [msgspec.structs.astuple(Journal(0, each))[1:] for each in missing])
    return found | lock(connection, missing)


def save(connection: Connection, changed: Collection[Journal]) -> None:
    _save.run(connection, [msgspec.structs.astuple(journal) for journal in changed])


def generations_of_started(connection: Connection, job_ids: Collection[str]) -> dict[str, int]:
    """The generation of each of the jobs that is a durable function, and has started."""
    return dict(run_in_chunks(connection, _started, job_ids))


def remove_some_discarded(connection: Connection, most: int) -> int:
    """Removes some rows of the journals whose jobs are gone. Call it until it returns zero."""
    query = sa.select(journals.c.seq).where(journals.c.job_id.is_(None)).limit(most // 10 + 1)
    seqs = connection.scalars(query.with_for_update(skip_locked=True)).all()
    if not seqs:
        return 0
    for table in (journal_entries, signals):
        if count := remove_some(connection, table, most, table.c.journal.in_(seqs)):
            return count
    run_in_chunks(connection, journals.delete().where(in_chunk(journals.c.seq)), seqs)
    return len(seqs)


def remove_some(connection: Connection, table: sa.Table, most: int, *conditions: Any) -> int:
    some = sa.select(*table.primary_key).where(*conditions).limit(most)
    return connection.execute(
        table.delete().where(sa.tuple_(*table.primary_key).in_(some))
    ).rowcount
