"""What follows in the same transaction when jobs end or slots free."""

import collections

import sqlalchemy as sa

from broker_sched.engine import admission, limits
from broker_sched.engine.schedules import ticks as ticking
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import runs
from broker_sched.model.states import FINAL_STATES
from broker_sched.protocol.events import PHASE_DEAD_LETTER
from broker_sched.store.schema import jobs
from broker_sched.store.sql import Row, among, each

_MOST_ROUNDS = 100

# Closing and reading in one statement makes each end count once. A provisional cancel is no end.
_close = (
    jobs.update()
    .where(among(jobs.c.id), jobs.c.is_open, jobs.c.phase >= PHASE_DEAD_LETTER)
    .where(sa.or_(*(jobs.c.state + "" == str(state) for state in FINAL_STATES)))
    .values(is_open=False, due_at=None)
    .returning(
        *(
            jobs.c[n]
            for n in ("id", "state", "reason", "key", "run_id", "step", "item", "schedule", "tick")
        )
    )
)


def conclude(turn: UnitOfWork) -> None:
    for _ in range(_MOST_ROUNDS):
        if not (turn.ended_jobs or turn.ended_ticks or turn.changed_limits or turn.changed_lines):
            return
        ids, turn.ended_jobs = turn.ended_jobs, []
        _follow(turn, each(turn.connection, _close, set(ids)))
        while turn.ended_ticks:
            ticking.tick_ended(turn, *turn.ended_ticks.pop())
        limits.grant(turn)
    # Skipping a very long chain must not hold up the tracker, so the clock goes on with it.
    later = jobs.update().where(among(jobs.c.id)).values(due_at=turn.due(turn.now))
    each(turn.connection, later, turn.ended_jobs)


def _follow(turn: UnitOfWork, ended: list[Row]) -> None:
    by_run = collections.defaultdict(list)
    for job in ended:
        if job.run_id is not None:
            by_run[job.run_id].append(job)
        elif job.schedule is not None:
            turn.ended_ticks.append((job.schedule, job.tick))
    if keyed := [job.id for job in ended if job.key is not None]:
        admission.tell_duplicates(turn, keyed)
    for run_id, its_jobs in by_run.items():
        runs.jobs_ended(turn, run_id, its_jobs)
