"""Removes jobs and runs that ended long ago."""

import sqlalchemy as sa

from broker_sched.model.rank import PHASE_DEAD_LETTER
from broker_sched.model.states import State
from broker_sched.protocol.notices import RUN
from broker_sched.store.queries.jobs import remove
from broker_sched.store.schema import jobs, notices, runs, steps
from broker_sched.store.sql import Connection

_MOST_JOBS = 500
_MOST_RUNS = 50


def remove_some_ended_before(connection: Connection, state: State, moment: float) -> int:
    """Returns how many jobs and runs went. Call it again until that is zero.

    A run goes as a whole. A provisional cancel stays, and so does a run whose cancel workers must
    still hear of.
    """
    old_jobs = sa.select(jobs.c.id).where(
        jobs.c.state == str(state),
        jobs.c.finished_at < moment,
        jobs.c.run_id.is_(None),
        jobs.c.phase >= PHASE_DEAD_LETTER,
    )
    ids = connection.scalars(old_jobs.limit(_MOST_JOBS)).all()
    remove(connection, ids)
    count = len(ids)

    has_notice = sa.exists().where(notices.c.kind == RUN, notices.c.name == runs.c.id)
    old_runs = sa.select(runs.c.id).where(
        runs.c.state == str(state), runs.c.finished_at < moment, ~has_notice
    )
    for run_id in connection.scalars(old_runs.limit(_MOST_RUNS)).all():
        count += _remove_run(connection, run_id)
        if count > 2 * _MOST_JOBS:
            break
    return count


def _remove_run(connection: Connection, run_id: str) -> int:
    ids = connection.scalars(sa.select(jobs.c.id).where(jobs.c.run_id == run_id)).all()
    remove(connection, ids)
    connection.execute(steps.delete().where(steps.c.run_id == run_id))
    connection.execute(runs.delete().where(runs.c.id == run_id))
    return len(ids) + 1
