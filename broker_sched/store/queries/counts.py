"""Counts over many jobs, each with a cheap way to tell beforehand whether it will be quick."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import sqlalchemy as sa

from broker_sched.model.broadcast import INBOX
from broker_sched.model.states import UNFINISHED_STATES, State
from broker_sched.model.times import moment
from broker_sched.protocol.fleet import Backlog
from broker_sched.protocol.requests import DeadGroup
from broker_sched.store.queries.job_status import read_error
from broker_sched.store.schema import jobs
from broker_sched.store.sql import Condition, Connection, Row, in_chunk, run_in_chunks, state_in

T = TypeVar("T")

_MOST_GROUPS = 500
_MOST_BACKLOGS = 200
_is_unfinished = state_in(jobs.c.state, UNFINISHED_STATES)
_is_dead = jobs.c.state == str(State.FAILED)


@dataclass(frozen=True)
class Count(Generic[T]):
    read: Callable[[Connection], T]
    over: Condition
    """The jobs that `read` has to visit."""
    quick_up_to: int

    def is_quick(self, connection: Connection) -> bool:
        beyond = sa.select(jobs.c.state).where(self.over).offset(self.quick_up_to).limit(1)
        return connection.scalar(beyond) is None


def _by_state(connection: Connection) -> dict[str, int]:
    query = sa.select(jobs.c.state, sa.func.count()).group_by(jobs.c.state)
    return dict.fromkeys(map(str, State), 0) | dict(connection.execute(query).all())


def _by_queue(connection: Connection) -> dict[str, dict[str, int]]:
    found: dict[str, dict[str, int]] = {}
    query = sa.select(jobs.c.queue, jobs.c.state, sa.func.count()).where(_is_unfinished)
    for queue, state, count in connection.execute(query.group_by(jobs.c.queue, jobs.c.state)):
        if not queue.startswith(INBOX):
            found.setdefault(queue, {})[state] = count
    return found


def _backlogs(connection: Connection) -> list[Backlog]:
    """The unfinished jobs by queue and fair key. The largest backlog comes first."""
    group = jobs.c.queue, jobs.c.fair_key
    by_state = [sa.func.count().filter(jobs.c.state == str(state)) for state in UNFINISHED_STATES]
    query = sa.select(*group, sa.func.min(jobs.c.submitted_at), *by_state).group_by(*group)
    query = query.where(_is_unfinished, jobs.c.fair_key.is_not(None))
    rows = connection.execute(query.order_by(sa.func.count().desc(), *group).limit(_MOST_BACKLOGS))
    return [
        Backlog(
            queue,
            fair_key,
            {str(state): n for state, n in zip(UNFINISHED_STATES, counts, strict=True) if n},
            moment(oldest),
        )
        for queue, fair_key, oldest, *counts in rows
    ]


def _dead_groups(connection: Connection) -> list[DeadGroup]:
    """Dead letters by task, error type and reason. The largest group comes first."""
    kind = jobs.c.task, jobs.c.error_type, jobs.c.reason
    query = sa.select(
        *kind,
        sa.func.count().label("size"),
        sa.func.min(jobs.c.finished_at).label("first_at"),
        sa.func.max(jobs.c.finished_at).label("last_at"),
        sa.func.max(jobs.c.seq).label("newest"),
    )
    query = query.where(_is_dead).group_by(*kind).order_by(sa.func.count().desc())
    groups = connection.execute(query.limit(_MOST_GROUPS)).all()
    by_seq = sa.select(jobs.c.seq, jobs.c.id, jobs.c.error).where(in_chunk(jobs.c.seq))
    rows = run_in_chunks(connection, by_seq, [group.newest for group in groups])
    examples = {row.seq: row for row in rows}
    return [_dead_group(group, examples[group.newest]) for group in groups]


def _dead_group(group: Row, example: Row) -> DeadGroup:
    return DeadGroup(
        task=group.task,
        error_type=group.error_type,
        reason=group.reason,
        count=group.size,
        first_at=moment(group.first_at or 0),
        last_at=moment(group.last_at or 0),
        example_id=example.id,
        example_message=example.error and read_error(example.error).message,
    )


BY_STATE = Count(_by_state, state_in(jobs.c.state, State), 50_000)
BY_QUEUE = Count(_by_queue, _is_unfinished, 20_000)
BACKLOGS = Count(_backlogs, _is_unfinished, 20_000)
DEAD_GROUPS = Count(_dead_groups, _is_dead, 20_000)
