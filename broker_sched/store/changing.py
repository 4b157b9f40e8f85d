"""Replaying and removing jobs, a chunk at a time, so that the tracker gets its turns."""

from collections.abc import Callable, Sequence

import msgspec
import sqlalchemy as sa

from broker_sched.model.control import Filter
from broker_sched.model.states import State
from broker_sched.settings import MIB
from broker_sched.store import outbox
from broker_sched.store.outbox import Outgoing
from broker_sched.store.reading import matching
from broker_sched.store.schema import failed_attempts, jobs

CHUNK = 500
_CHUNK_BYTES = 16 * MIB
_OF_AN_ATTEMPT = (
    *("picked_at", "started_at", "finished_at", "retry_at", "worker"),
    *("reason", "error_type", "progress", "error", "result"),
)


class Replayed(msgspec.Struct):
    id: str
    queue: str
    priority: int | None
    generation: int
    properties: bytes | None
    body: bytes


def count_dead(connection: sa.Connection, wanted: Filter) -> int:
    return connection.scalar(sa.select(sa.func.count()).where(*_dead(wanted, None))) or 0


def replay_if_dead(
    connection: sa.Connection,
    wanted: Filter,
    before: int | None,
    release: Callable[[Replayed], Outgoing],
) -> list[int]:
    """Returns their `seq`. Going down from `before`, none is met again after it fails anew."""
    query = (
        sa.select(jobs.c.seq, *(jobs.c[name] for name in Replayed.__struct_fields__))
        .where(*_dead(wanted, before), jobs.c.body.is_not(None))
        .order_by(jobs.c.seq.desc())
        .limit(CHUNK)
    )
    seqs, messages, size = [], [], 0
    with connection.execute(query) as rows:
        for seq, *fields in rows:
            job = Replayed(*fields)
            job.generation += 1
            seqs.append(seq)
            messages.append(release(job))
            if (size := size + len(job.body)) > _CHUNK_BYTES:
                break
    afresh = {"state": str(State.QUEUED), "generation": jobs.c.generation + 1, "attempt": 1}
    values = afresh | {"phase": 0} | dict.fromkeys(_OF_AN_ATTEMPT)
    connection.execute(jobs.update().where(jobs.c.seq.in_(seqs)).values(values))
    outbox.add(connection, messages)
    return seqs


def purge_if_dead(connection: sa.Connection, wanted: Filter, before: int | None) -> list[int]:
    query = sa.select(jobs.c.seq, jobs.c.id).where(*_dead(wanted, before))
    return _remove(
        connection, connection.execute(query.order_by(jobs.c.seq.desc()).limit(CHUNK)).all()
    )


def remove_if_ended_before(connection: sa.Connection, state: State, moment: float) -> list[int]:
    query = sa.select(jobs.c.seq, jobs.c.id).where(
        jobs.c.state == str(state), jobs.c.finished_at < moment
    )
    return _remove(connection, connection.execute(query.limit(CHUNK)).all())


def _dead(wanted: Filter, before: int | None) -> list[sa.ColumnElement[bool]]:
    return matching(wanted, State.FAILED) + ([] if before is None else [jobs.c.seq < before])


def _remove(connection: sa.Connection, rows: Sequence[Sequence[object]]) -> list[int]:
    if not rows:
        return []
    seqs, ids = zip(*rows, strict=True)
    connection.execute(failed_attempts.delete().where(failed_attempts.c.job_id.in_(ids)))
    connection.execute(jobs.delete().where(jobs.c.seq.in_(seqs)))
    return list(seqs)
