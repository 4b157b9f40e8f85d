"""Removes jobs and runs that ended long ago."""

from broker_sched.engine.unit_of_work import UnitOfWork, concurrent
from broker_sched.model.continuation import RUN, Continuation, Kind, subject
from broker_sched.model.states import State
from broker_sched.store.queries import jobs, retention

_MOST_RUNS = 20


@concurrent
def remove_some_ended_before(work: UnitOfWork, state: State, moment: float) -> int:
    """Returns how many jobs and runs went. Call it again until that is zero.

    A run's own row goes first, so that nobody sees a run that lacks some of its steps.
    """
    ids = retention.old_jobs(work.connection, state, moment, 2 * work.budget.slice_rows)
    jobs.remove(work.connection, ids)
    run_ids = retention.remove_old_runs(work.connection, state, moment, _MOST_RUNS)
    work.todo += [
        Continuation(subject=subject(RUN, each), kind=Kind.REMOVE_RUN) for each in run_ids
    ]
    return len(ids) + len(run_ids)


def remove_rest_of_run(work: UnitOfWork, continuation: Continuation) -> None:
    most = work.budget.slice_rows
    ids = retention.jobs_of_run(work.connection, continuation.name, most)
    jobs.remove(work.connection, ids)
    count = len(ids) + retention.remove_steps(work.connection, continuation.name, most)
    work.budget.spend(count)
    if count:
        work.todo.append(continuation)
