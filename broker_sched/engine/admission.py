"""Takes in jobs that have a key, a time, limits or a fair key.

The server may hear of a job twice, from the broker's copy and from a worker that passes it on, and
any message may be delivered again. It admits the job once.
"""

from collections.abc import Sequence

from broker_sched.engine import journals, keys, notices
from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model.outcome import CANCELLED
from broker_sched.model.rank import Rank
from broker_sched.model.states import State
from broker_sched.model.transitions import ADMIT, CANCEL, may_replace
from broker_sched.store.queries import jobs, runs
from broker_sched.store.rows import DeadLetter, PendingJob, Report
from broker_sched.store.sql import Row


def admit(work: UnitOfWork, arrivals: Sequence[PendingJob]) -> None:
    if not arrivals:
        return
    by_key = keys.Sorting(work, journals.without_stale_suspensions(work, arrivals))
    by_key.update_holders()
    new = _not_admitted_before(work, by_key.originals)
    _detach_from_missing_runs(work, new)
    for job in new:
        if job.is_new and job.fair_key and not (job.key or job.run_id or job.tick):
            job.is_open = None  # Nothing follows from its end, which saves a write.
    # A job that is back from a worker, as for its permits, has left room in its queue's window.
    work.changed_queues.update(job.queue for job in new if job.fair_key and not job.is_new)
    cancelled = notices.cancelled_among(work, new) | by_key.cancelled
    cancelled -= journals.request_cancels(work, cancelled)
    apply(work, CANCEL, [job for job in new if job.id in cancelled], CANCELLED)
    apply(work, ADMIT, [job for job in new if job.id not in cancelled])
    by_key.link_duplicates()


def admit_late_duplicates(
    work: UnitOfWork, reports: Sequence[Report], letters: Sequence[DeadLetter]
) -> None:
    """Makes jobs of the duplicates that, as these reports show, found their key free."""
    if late := keys.take_late_spares(work, reports, letters):
        admit(work, [spare.job for spare, _ in late])
        keys.follow_spares(work, late)


def _detach_from_missing_runs(work: UnitOfWork, arrivals: Sequence[PendingJob]) -> None:
    """After a restore, a step may come from a run that the store lacks. It goes on as a job."""
    known = runs.existing(work.connection, {job.run_id for job in arrivals if job.run_id})
    for job in arrivals:
        if job.run_id not in known:
            job.run_id = None


def _not_admitted_before(work: UnitOfWork, arrivals: Sequence[PendingJob]) -> list[PendingJob]:
    """For each job the arrival of the highest rank, if that is news to the store."""
    stored = {row.id: row for row in jobs.lock(work.connection, {job.id for job in arrivals})}
    new: dict[str, PendingJob] = {}
    for job in arrivals:
        if job.id in new:
            is_news = job.rank > new[job.id].rank
        else:
            is_news = job.id not in stored or _outranks(job, stored[job.id])
        if is_news:
            job.is_new = job.id not in stored
            if not job.is_new:  # A job that is back from a worker no longer carries it.
                job.fair_key = stored[job.id].fair_key or job.fair_key
            new[job.id] = job
    return list(new.values())


def _outranks(job: PendingJob, row: Row) -> bool:
    if row.is_open is False and row.generation == job.generation:
        return False  # A second execution's retry must not reopen a job that has been closed.
    return may_replace(State(row.state), Rank(row.generation, row.attempt, row.phase), job.rank)
