"""Jobs that should be in a queue, and sending them there again."""

from collections import defaultdict
from collections.abc import Mapping

import sqlalchemy as sa

from broker_sched.engine import release
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model.priority import from_property
from broker_sched.model.states import State
from broker_sched.protocol.events import PHASE_ENDED, phase_of_restart
from broker_sched.protocol.requests import Filter
from broker_sched.store.queries.search import Condition, matching
from broker_sched.store.schema import jobs, slots

_RANK = jobs.c.state, jobs.c.generation, jobs.c.attempt, jobs.c.phase


def _is_due(by: float) -> Condition:
    is_retry_due = (jobs.c.state == str(State.RETRYING)) & (jobs.c.retry_at < by)
    return ((jobs.c.state == str(State.QUEUED)) | is_retry_due) & jobs.c.body.is_not(None)


def due(connection: sa.Connection, wanted: Filter, by: float) -> dict[str, list[tuple[int, int]]]:
    """Their `seq` and their rank, by queue."""
    found = defaultdict(list)
    query = sa.select(jobs.c.queue, jobs.c.seq, *_RANK).where(*matching(wanted, None), _is_due(by))
    for queue, seq, *rank in connection.execute(query.order_by(jobs.c.seq)):
        found[queue].append((seq, hash(tuple(rank))))
    return found


def unmoved(connection: sa.Connection, ranks: Mapping[int, int]) -> list[tuple[str, int]]:
    """The ids and sizes of those that have not started, and that no other call has resent."""
    query = sa.select(jobs.c.seq, jobs.c.id, sa.func.length(jobs.c.body), *_RANK)
    rows = connection.execute(query.where(jobs.c.seq.in_(ranks)).order_by(jobs.c.seq))
    return [(job, size) for seq, job, size, *rank in rows if hash(tuple(rank)) == ranks[seq]]


def resend_some(turn: UnitOfWork, ranks: Mapping[int, int]) -> int:
    """As many as fit in memory. It is the same attempt, so a job keeps the slots of its limits."""
    ids = release.within_memory(unmoved(turn.connection, ranks))
    rows = release.load(turn, ids)
    query = sa.select(slots.c.job_id, slots.c.generation, slots.c.attempt)
    held = set(turn.connection.execute(query.where(slots.c.job_id.in_(ids))).tuples())
    for row in rows:
        if row.phase == PHASE_ENDED:  # What was lost is its retry.
            row.attempt, row.phase = row.attempt + 1, 0
        row.phase = phase_of_restart(row.phase // phase_of_restart(1) + 1)
        row.priority = from_property(row.priority)
        row.is_open, row.needs = True, None
    for granted in (True, False):
        alike = [r for r in rows if ((r.id, r.generation, r.attempt) in held) is granted]
        release.advance(turn, alike, granted=granted)
    return len(rows)
