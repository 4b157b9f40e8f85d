"""Finishes a unit of work: what follows from the jobs that ended and the permits that freed."""

import collections

from broker_sched.engine import admission, limits
from broker_sched.engine.schedules import ticks
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import runs
from broker_sched.store.queries import jobs, timers

_MOST_ROUNDS = 100


def finish(work: UnitOfWork) -> None:
    """Runs before every commit. One round may end more jobs, so it repeats until none is left."""
    for _ in range(_MOST_ROUNDS):
        if not _has_more(work):
            return
        _close_jobs(work)
        while work.ended_ticks:
            schedule, tick = work.ended_ticks.pop()
            ticks.tick_ended(work, schedule, tick)
        limits.grant(work)
    # Skipping a very long chain must not hold up the tracker, so the clock goes on with it.
    timers.set_due_at(work.connection, work.jobs_to_close, work.wake_clock_at(work.now))


def _has_more(work: UnitOfWork) -> bool:
    return bool(
        work.jobs_to_close or work.ended_ticks or work.changed_limits or work.changed_wait_queues
    )


def _close_jobs(work: UnitOfWork) -> None:
    """Carries out `Effect.CLOSE`: tells each ended job's duplicates, run or schedule."""
    ids, work.jobs_to_close = set(work.jobs_to_close), []
    ended = jobs.close_if_ended(work.connection, ids)
    admission.answer_duplicates(work, [job.id for job in ended if job.key is not None])
    by_run = collections.defaultdict(list)
    for job in ended:
        if job.run_id is not None:
            by_run[job.run_id].append(job)
        elif job.schedule is not None:
            work.ended_ticks.append((job.schedule, job.tick))
    for run_id, its_jobs in by_run.items():
        runs.jobs_ended(work, run_id, its_jobs)
