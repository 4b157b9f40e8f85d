"""Finds the jobs that should be in a queue, for `jobs.resend`."""

from collections import defaultdict
from collections.abc import Mapping

import sqlalchemy as sa

from broker_sched.model.states import State
from broker_sched.protocol.requests import Filter
from broker_sched.store.queries.search import matching
from broker_sched.store.schema import jobs
from broker_sched.store.sql import Connection, columns

Snapshot = Mapping[int, int]
"""For each job's `seq`, a hash of its state and rank, which changes whenever the job moves."""

_PROGRESS = columns(jobs, "state", "generation", "attempt", "phase")


def expected_in_queues(
    connection: Connection, wanted: Filter, now: float
) -> dict[str, dict[int, int]]:
    """A snapshot, by queue, of the jobs that are queued or whose retry is due."""
    is_retry_due = (jobs.c.state == str(State.RETRYING)) & (jobs.c.retry_at < now)
    query = sa.select(jobs.c.queue, jobs.c.seq, *_PROGRESS).where(
        *matching(wanted, None),
        (jobs.c.state == str(State.QUEUED)) | is_retry_due,
        jobs.c.body.is_not(None),
    )
    found: dict[str, dict[int, int]] = defaultdict(dict)
    for queue, seq, *progress in connection.execute(query.order_by(jobs.c.seq)):
        found[queue][seq] = hash(tuple(progress))
    return found


def unchanged_since(connection: Connection, snapshot: Snapshot) -> list[tuple[str, int]]:
    """The ids and sizes of the jobs that have not started, and that no other call has resent."""
    query = sa.select(jobs.c.seq, jobs.c.id, sa.func.length(jobs.c.body), *_PROGRESS)
    rows = connection.execute(query.where(jobs.c.seq.in_(snapshot)).order_by(jobs.c.seq))
    return [
        (job_id, size)
        for seq, job_id, size, *progress in rows
        if hash(tuple(progress)) == snapshot[seq]
    ]
