"""Finds and removes jobs and runs that ended long ago."""

from collections.abc import Sequence

import sqlalchemy as sa

from broker_sched.model.rank import PHASE_DEAD_LETTER
from broker_sched.model.states import State
from broker_sched.protocol.notices import RUN
from broker_sched.store.queries.jobs import SIZE
from broker_sched.store.schema import jobs, notices, runs, steps
from broker_sched.store.sql import Connection, ids_within, in_chunk, run_in_chunks


def old_jobs(connection: Connection, state: State, moment: float, most: int) -> list[str]:
    """The ids of jobs that ended before then. Steps and provisional cancels are left out."""
    query = sa.select(jobs.c.id, SIZE).where(
        jobs.c.state == str(state),
        jobs.c.finished_at < moment,
        jobs.c.run_id.is_(None),
        jobs.c.phase >= PHASE_DEAD_LETTER,
    )
    locking = query.order_by(jobs.c.finished_at).limit(most).with_for_update(skip_locked=True)
    return ids_within(connection.execute(locking).all())


def remove_old_runs(
    connection: Connection, state: State, moment: float, most: int
) -> Sequence[str]:
    """Removes the rows of old runs, without their steps and jobs, and returns their ids.

    A run stays for as long as workers must still hear of its cancel.
    """
    has_notice = sa.exists().where(notices.c.kind == RUN, notices.c.name == runs.c.id)
    query = sa.select(runs.c.id).where(
        runs.c.state == str(state), runs.c.finished_at < moment, ~has_notice
    )
    ids = connection.scalars(query.limit(most).with_for_update(skip_locked=True, of=runs)).all()
    run_in_chunks(connection, runs.delete().where(in_chunk(runs.c.id)), ids)
    return ids


def jobs_of_run(connection: Connection, run_id: str, most: int) -> list[str]:
    query = sa.select(jobs.c.id, SIZE).where(jobs.c.run_id == run_id).limit(most)
    return ids_within(connection.execute(query).all())


def remove_steps(connection: Connection, run_id: str, most: int) -> int:
    """Removes some of a run's steps, and returns how many."""
    of_run = steps.c.run_id == run_id
    names = connection.scalars(sa.select(steps.c.name).where(of_run).limit(most)).all()
    run_in_chunks(connection, steps.delete().where(of_run, in_chunk(steps.c.name)), names)
    return len(names)
