"""Jobs that should be in a queue, and sending them there again."""

from array import array
from collections import defaultdict
from collections.abc import Sequence

import sqlalchemy as sa

from broker_sched.model.control import Filter
from broker_sched.model.events import PHASE_ENDED, phase_of_restart
from broker_sched.model.priority import Priority
from broker_sched.model.states import State
from broker_sched.store import release
from broker_sched.store.schema import jobs, slots
from broker_sched.store.searching import Condition, matching
from broker_sched.store.turn import Turn


def _is_due(by: float) -> Condition:
    is_retry_due = (jobs.c.state == str(State.RETRYING)) & (jobs.c.retry_at < by)
    return ((jobs.c.state == str(State.QUEUED)) | is_retry_due) & jobs.c.body.is_not(None)


def due(connection: sa.Connection, wanted: Filter, by: float) -> dict[str, "array[int]"]:
    """Their `seq`, by queue."""
    found: dict[str, array[int]] = defaultdict(lambda: array("q"))
    query = sa.select(jobs.c.queue, jobs.c.seq).where(*matching(wanted, None), _is_due(by))
    for queue, seq in connection.execute(query.order_by(jobs.c.seq)):
        found[queue].append(seq)
    return found


def still_due(connection: sa.Connection, seqs: Sequence[int], by: float) -> list[tuple[str, int]]:
    """Their ids and sizes."""
    query = sa.select(jobs.c.id, sa.func.length(jobs.c.body))
    query = query.where(jobs.c.seq.in_(seqs), _is_due(by)).order_by(jobs.c.seq)
    return list(connection.execute(query).tuples())


def resend(turn: Turn, ids: list[str]) -> int:
    """It is the same attempt, so a job keeps the slots of its limits."""
    rows = [row for row in release.load(turn, ids) if row.state in (State.QUEUED, State.RETRYING)]
    query = sa.select(slots.c.job_id, slots.c.generation, slots.c.attempt)
    held = set(turn.connection.execute(query.where(slots.c.job_id.in_(ids))).tuples())
    for row in rows:
        if row.phase == PHASE_ENDED:  # What was lost is its retry.
            row.attempt, row.phase = row.attempt + 1, 0
        row.phase = phase_of_restart(row.phase // phase_of_restart(1) + 1)
        row.priority = min(row.priority or Priority.MEDIUM.value, Priority.CRITICAL.value)
        row.is_open, row.needs = True, None
    for granted in (True, False):
        alike = [r for r in rows if ((r.id, r.generation, r.attempt) in held) is granted]
        release.advance(turn, alike, granted=granted)
    return len(rows)
