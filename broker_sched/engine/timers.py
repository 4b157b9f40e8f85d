"""Acts on whatever is due, and gives a scheduled job another time."""

from broker_sched.engine.schedules import ticks
from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model.errors import JobNotFound, RequestFailed
from broker_sched.model.states import FINAL_STATES, State
from broker_sched.model.times import read_time
from broker_sched.model.transitions import WAKE
from broker_sched.protocol.requests import MoveJob
from broker_sched.store.queries import jobs, permits, timers

_MOST_JOBS = 1000


def run_due(work: UnitOfWork, missed_before: float) -> None:
    """Wakes due jobs, frees rate permits and fires ticks. See `fire_due` for `missed_before`."""
    times = timers.next_times(work.connection)
    _wake_jobs(work, [priority for priority, at in times.job_by_priority.items() if at <= work.now])
    if times.permit <= work.now:
        work.changed_limits |= permits.free_due(work.connection, work.now)
    if times.tick <= work.now:
        ticks.fire_due(work, missed_before)


def _wake_jobs(work: UnitOfWork, priorities: list[int]) -> None:
    ids = timers.due_jobs(work.connection, priorities, work.now, _MOST_JOBS)
    due = jobs.load(work.connection, ids)
    # A final job is due only because an earlier unit of work left its closing to the clock.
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
