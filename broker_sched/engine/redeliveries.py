"""Tells a redelivered event that was committed before from one that was not."""

from collections.abc import Sequence

import sqlalchemy as sa

from broker_sched.model.states import State
from broker_sched.protocol.events import Event
from broker_sched.store.schema import failed_attempts, jobs
from broker_sched.store.sql import among, each

_ranks = sa.select(jobs.c.id, jobs.c.generation, jobs.c.attempt, jobs.c.phase).where(
    among(jobs.c.id)
)
_failures = sa.select(
    failed_attempts.c.job_id, failed_attempts.c.generation, failed_attempts.c.attempt
).where(among(failed_attempts.c.job_id))


def unrecorded(connection: sa.Connection, ends: Sequence[Event], phase: int) -> list[Event]:
    """Ask before writing them, which would give each job's row this `phase`."""
    ranks = {row.id: row[1:] for row in each(connection, _ranks, {e.id for e in ends})}
    # Another server may have recorded a later attempt first, so a retry goes by its own row.
    retried = {e.id for e in ends if e.state is State.RETRYING}
    failures = set(map(tuple, each(connection, _failures, retried)))
    return [
        e
        for e in ends
        if (
            (e.id, e.generation, e.attempt) not in failures
            if e.state is State.RETRYING
            else ranks.get(e.id, ()) < (e.generation, e.attempt, phase)
        )
    ]
