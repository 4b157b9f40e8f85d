"""Finds the rows that nothing will move, as far as the store alone can prove it.

Each function returns up to `most` of them. It may read a whole index, so the rescuer first calls it
outside any writing transaction, and then again with `among` to confirm what it found.
"""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from broker_sched.model.continuation import JOB, LIMIT, RUN, SCHEDULE
from broker_sched.model.rank import PHASE_DEAD_LETTER
from broker_sched.model.schedule import tick_id
from broker_sched.model.states import FINAL_STATES, State
from broker_sched.model.transitions import IN_THE_BROKER
from broker_sched.protocol.notices import QUEUE, Notice
from broker_sched.store.queries import continuations, notices, workers
from broker_sched.store.queries.jobs import HAS_ENDED, SIZE
from broker_sched.store.queries.schedules import TickState
from broker_sched.store.schema import (
    jobs,
    journals,
    lines,
    runs,
    schedules,
    set_aside,
    slots,
    ticks,
)
from broker_sched.store.sql import (
    Condition,
    Connection,
    Row,
    in_chunk,
    run_in_chunks,
    state_in,
    unindexed,
)

Among = Collection[str] | None
MOST_FOUND = 100


def _first(
    connection: Connection, column: sa.Column[str], among: Among, *conditions: Condition
) -> list[str]:
    query = sa.select(column).distinct().where(*conditions).limit(MOST_FOUND)
    return list(connection.scalars(query if among is None else query.where(column.in_(among))))


def _has_no_work_left(kind: str, name: sa.ColumnElement[str]) -> Condition:
    return ~continuations.exists_for(sa.literal(f"{kind} ") + name)


_attempt_goes_on = sa.exists().where(
    jobs.c.id == slots.c.job_id,
    jobs.c.generation == slots.c.generation,
    jobs.c.attempt == slots.c.attempt,
    jobs.c.phase < PHASE_DEAD_LETTER,
)
_is_leaked = slots.c.frees_at.is_(None) & ~_attempt_goes_on


def holders_of_leaked_permits(connection: Connection, among: Among = None) -> list[str]:
    """The ids of jobs with a permit whose attempt is over, or that have no row."""
    return _first(connection, slots.c.job_id, among, _is_leaked)


def leaked_permits(connection: Connection, job_ids: Collection[str]) -> Sequence[Row]:
    return connection.execute(slots.select().where(slots.c.job_id.in_(job_ids), _is_leaked)).all()


def idle_limits(connection: Connection, among: Among = None) -> list[str]:
    """The keys of limits at which jobs wait, though nobody holds a permit."""
    is_held = sa.exists().where(slots.c.key == lines.c.blocked_on)
    has_no_work = _has_no_work_left(LIMIT, lines.c.blocked_on)
    return _first(connection, lines.c.blocked_on, among, ~is_held, has_no_work)


def missing_wait_queues(connection: Connection, among: Among = None) -> list[str]:
    """The names of wait queues that have jobs but no row, while no grant is left to make one."""
    if continuations.is_any_left_of_type(connection, LIMIT):
        return []
    has_row = sa.exists().where(lines.c.name == jobs.c.blocked_on)
    awaits_permits = jobs.c.blocked_on.is_not(None) & jobs.c.turn.is_(None)
    return _first(connection, jobs.c.blocked_on, among, awaits_permits, ~has_row)


def needs_of_wait_queue(connection: Connection, name: str) -> bytes:
    query = sa.select(jobs.c.needs).where(jobs.c.blocked_on == name).limit(1)
    return connection.scalar(query) or b"[]"


def _is_set_aside(kind: str, name: sa.ColumnElement[str]) -> Condition:
    return sa.exists().where(set_aside.c.id == sa.literal(f"{kind} ") + name)


def jobs_without_timer(connection: Connection, among: Among = None) -> list[str]:
    """The ids of scheduled jobs that the clock would never look at."""
    is_scheduled = jobs.c.state == str(State.SCHEDULED)
    is_forgotten = jobs.c.due_at.is_(None) & ~_is_set_aside(JOB, jobs.c.id)
    return _first(connection, jobs.c.id, among, is_scheduled, is_forgotten)


def functions_with_duplicate(connection: Connection, among: Among = None) -> Sequence[Row]:
    """The durable functions that should have a message, though one of theirs was dropped."""
    query = (
        sa.select(jobs.c.id, jobs.c.state, jobs.c.retry_at, SIZE, journals.c.duplicate_at)
        .join_from(journals, jobs, jobs.c.id == journals.c.job_id)
        .where(
            journals.c.duplicate_at.is_not(None),
            journals.c.is_open,
            journals.c.generation == jobs.c.generation,
            state_in(unindexed(jobs.c.state), IN_THE_BROKER),
            jobs.c.body.is_not(None),
        )
        .order_by(journals.c.duplicate_at)
    )
    chosen = query.limit(MOST_FOUND) if among is None else query.where(jobs.c.id.in_(among))
    return connection.execute(chosen).all()


def _run_has(*conditions: Condition) -> Condition:
    return sa.exists().where(jobs.c.run_id == runs.c.id, *conditions)


def idle_runs(connection: Connection, among: Among = None) -> list[str]:
    """The ids of running runs of which no job is on its way, and no work is left."""
    moving = [
        _run_has(state_in(jobs.c.state, (State.SCHEDULED, *IN_THE_BROKER))),
        _run_has(jobs.c.state == str(State.RUNNING), jobs.c.worker.is_not(None)),
        # Any other waiting job is on hold, for parents or for a place.
        _run_has(
            jobs.c.state == str(State.WAITING),
            jobs.c.blocked_on.is_not(None) | (sa.func.length(jobs.c.suspension) > 0),
        ),
        _run_has(jobs.c.state == str(State.CANCELLED), jobs.c.phase < PHASE_DEAD_LETTER),
    ]
    is_running = runs.c.state == str(State.RUNNING)
    has_no_work = _has_no_work_left(RUN, runs.c.id)
    return _first(
        connection, runs.c.id, among, is_running, has_no_work, *(~each for each in moving)
    )


def unclosed_jobs(connection: Connection, run_id: str) -> list[str]:
    """The ids of a run's jobs that have ended without the run having learnt of it."""
    of_run = (jobs.c.run_id == run_id) & state_in(jobs.c.state, sorted(FINAL_STATES))
    return _first(connection, jobs.c.id, None, of_run, jobs.c.is_open.is_(True), HAS_ENDED)


def ended_ticks(connection: Connection, among: Among = None) -> list[tuple[str, float]]:
    """The ticks that count as started, though their job or run has ended or is gone."""
    query = sa.select(ticks.c.schedule, ticks.c.tick).where(
        ticks.c.state == str(TickState.STARTED), _has_no_work_left(SCHEDULE, ticks.c.schedule)
    )
    rows = connection.execute(query if among is None else query.where(ticks.c.schedule.in_(among)))
    started = {tick_id(name, at): (name, at) for name, at in rows}
    is_unfinished: dict[Any, Condition] = {
        jobs: ~HAS_ENDED,
        runs: runs.c.finished_at.is_(None),
    }
    for table, condition in is_unfinished.items():
        going_on = sa.select(table.c.id).where(in_chunk(table.c.id), condition)
        for row in run_in_chunks(connection, going_on, list(started)):
            del started[row.id]
    return list(started.values())[:MOST_FOUND]


def idle_schedules(connection: Connection, among: Among = None) -> list[str]:
    """The names of schedules that have no next time, and no tick whose end would give them one."""
    has_tick = sa.exists().where(
        ticks.c.schedule == schedules.c.name, ticks.c.state == str(TickState.STARTED)
    )
    is_idle = schedules.c.next_at.is_(None) & ~schedules.c.paused & ~has_tick
    has_no_work = _has_no_work_left(SCHEDULE, schedules.c.name)
    return _first(connection, schedules.c.name, among, is_idle, has_no_work)


def schedules_due_after(connection: Connection, moment: float, after_name: str) -> Sequence[Row]:
    """A page of the schedules whose next tick comes after a time, by name."""
    query = schedules.select().where(schedules.c.name > after_name, schedules.c.next_at > moment)
    return connection.execute(query.order_by(schedules.c.name).limit(MOST_FOUND)).all()


def shorten_rate_permits(connection: Connection, now: float, margin: float) -> int:
    """Lets no permit last more than its period from now. Returns how many did."""
    key = sa.tuple_(*slots.primary_key)
    too_late = sa.select(*slots.primary_key).where(slots.c.frees_at > slots.c.period + now + margin)
    change = slots.update().where(key.in_(too_late.limit(10 * MOST_FOUND)))
    return connection.execute(change.values(frees_at=slots.c.period + now)).rowcount


def forgotten_pauses(connection: Connection) -> list[Notice]:
    """The pauses and resumes that workers obey, and that are newer than those in the store."""
    heard = [pause for beat, _ in workers.latest_heartbeats(connection) for pause in beat.pauses]
    latest = {pause.queue: pause for pause in sorted(heard, key=lambda pause: pause.version)}
    stored = notices.versions(connection, [(QUEUE, queue) for queue in latest])
    return [
        Notice(QUEUE, queue, pause.version, pause.is_on)
        for queue, pause in latest.items()
        if pause.version > stored.get((QUEUE, queue), 0)
    ][:MOST_FOUND]
