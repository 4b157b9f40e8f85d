"""The labels by which a filter finds a job. A job with no `meta` has no row here."""

from collections.abc import Collection, Mapping, Sequence

import sqlalchemy as sa

from broker_sched.model.labels import label
from broker_sched.store.rows import Copy, PendingJob
from broker_sched.store.schema import job_labels, jobs
from broker_sched.store.sql import (
    BulkInsert,
    Condition,
    Connection,
    in_chunk,
    run_in_chunks,
    skip_existing,
)

_add = BulkInsert(job_labels, on_conflict=skip_existing)
# Given EXISTS, PostgreSQL would read the labels of all jobs, and not only of those that it walks.
_of_job = sa.select(job_labels.c.labels).where(job_labels.c.job_id == jobs.c.id).scalar_subquery()


def add(connection: Connection, written: Sequence[Copy] | Sequence[PendingJob]) -> None:
    """Call it after the write of the jobs, whose locks keep two servers from a deadlock here."""
    _add.run(connection, [(job.id, job.labels) for job in written if job.labels])


def remove(connection: Connection, ids: Collection[str]) -> None:
    run_in_chunks(connection, job_labels.delete().where(in_chunk(job_labels.c.job_id)), ids)


def matching(meta: Mapping[str, str | int]) -> list[Condition]:
    return [_of_job.contains(label(name, value)) for name, value in meta.items()]
