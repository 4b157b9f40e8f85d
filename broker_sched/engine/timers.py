"""Acts on whatever is due, and gives a scheduled job another time."""

import logging
from collections.abc import Sequence

from broker_sched.engine.isolation import isolate
from broker_sched.engine.schedules import ticks
from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork, concurrent
from broker_sched.model.continuation import JOB, subject
from broker_sched.model.errors import JobNotFound, RequestFailed
from broker_sched.model.states import FINAL_STATES, State
from broker_sched.model.times import read_time
from broker_sched.model.transitions import WAKE
from broker_sched.protocol.requests import MoveJob
from broker_sched.store.queries import jobs, permits, set_aside, timers

log = logging.getLogger("broker_sched.server")


@concurrent
def run_due(work: UnitOfWork, missed_before: float) -> bool:
    """Wakes due jobs, frees rate permits and fires ticks. See `fire_due` for `missed_before`.

    Returns False if it changed no job, as when another server has locked all that is due.
    """
    times = timers.next_times(work.connection)
    _wake_jobs(work, [priority for priority, at in times.job_by_priority.items() if at <= work.now])
    if times.permit <= work.now:
        for key in permits.free_due(work.connection, work.now, work.budget.slice_rows):
            work.note_changed_limit(key)
    if times.tick <= work.now:
        ticks.fire_due(work, missed_before)
    return work.budget.is_touched or bool(work.changed_limits or work.todo)


def _wake_jobs(work: UnitOfWork, priorities: list[int]) -> None:
    def set_job_aside(job_id: str, cause: str) -> None:
        log.error("job %r cannot be woken, and is set aside: %s", job_id, cause)
        timers.set_due_at(work.connection, [job_id], None)
        set_aside.add(work.connection, subject(JOB, job_id), cause)

    ids = timers.due_jobs(work.connection, priorities, work.now, 2 * work.budget.slice_rows)
    isolate(work, ids, lambda some: _wake(work, some), set_job_aside)


def _wake(work: UnitOfWork, ids: Sequence[str]) -> None:
    due = jobs.load(work.connection, ids)
    # A final job is due only because a server of release 0.1 left its closing to the clock.
    ended = [job.id for job in due if job.state in FINAL_STATES]
    timers.set_due_at(work.connection, ended, None)
    work.jobs_to_close += ended
    apply(work, WAKE, [job for job in due if job.state not in FINAL_STATES])


def move(work: UnitOfWork, params: MoveJob) -> str:
    """Gives a scheduled job another time, and returns its id."""
    if (params.run_at is None) == (params.delay is None):
        raise RequestFailed("give run_at or delay")
    found = jobs.find(work.connection, params)
    if found is None:
        raise JobNotFound(f"there is no job {params.id or params.key!r}")
    if found.state != State.SCHEDULED:
        raise RequestFailed(
            f"job {found.id!r} is {found.state}, and only a scheduled one can be moved", "conflict"
        )
    (job,) = jobs.load(work.connection, [found.id])
    job.run_at = _new_time(params, work.now)
    apply(work, WAKE, [job])
    return job.id


def _new_time(params: MoveJob, now: float) -> float:
    if not params.run_at:
        return now + max(params.delay or 0, 0)
    try:
        return read_time(params.run_at, "run_at").timestamp()
    except ValueError as error:
        raise RequestFailed(str(error)) from None
