"""Sends jobs again whose messages the broker has lost."""

from collections.abc import Sequence

from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model.priority import from_property
from broker_sched.model.rank import PHASE_ENDED, PHASE_UNRELEASED, phase_of_restart, restarts_in
from broker_sched.model.transitions import RESEND
from broker_sched.store.queries import jobs, journals, lost_jobs, permits
from broker_sched.store.queries.lost_jobs import Snapshot
from broker_sched.store.sql import ids_within


def resend_some(work: UnitOfWork, snapshot: Snapshot) -> int:
    """Resends as many unchanged jobs as fit in memory, and returns how many."""
    rows = lost_jobs.unchanged_since(work.connection, snapshot)
    return resend(work, ids_within([(row.id, row.size) for row in rows]))


def resend(work: UnitOfWork, ids: Sequence[str]) -> int:
    """Sends the same attempt again, so a job keeps its turn and any permits that it holds."""
    lost = jobs.load(work.connection, ids)
    holders = permits.holding_attempts(work.connection, ids)
    claimed = journals.lock(work.connection, ids)
    for job in lost:
        if job.phase == PHASE_ENDED:  # What was lost is its retry.
            job.attempt += 1
            job.phase = PHASE_UNRELEASED
        if job.id in claimed:  # The events of its last stretch may be lost too.
            job.generation, job.attempt, job.phase = max(job.rank, claimed[job.id].rank)
        job.phase = phase_of_restart(restarts_in(job.phase) + 1)
        job.priority = from_property(job.priority)
        job.is_open = True
        job.needs = None
        job.suspension = job.suspension and b""  # Its next stretch sees what it waits for.
        job.has_permits = (job.id, job.generation, job.attempt) in holders
        job.has_turn = job.turn is not None
    for journal in claimed.values():
        journal.duplicate_at = None
    journals.save(work.connection, claimed.values())
    apply(work, RESEND, lost)
    return len(lost)
