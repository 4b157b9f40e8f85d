"""Cancelling jobs and pausing queues: exact in the store, and by a notice to all workers."""

import hashlib
from collections.abc import Collection, Sequence

import sqlalchemy as sa

from broker_sched.engine import release
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model import codec
from broker_sched.model.outcome import failure
from broker_sched.model.states import Reason, State
from broker_sched.protocol.events import PHASE_DEAD_LETTER, PHASE_ENDED
from broker_sched.protocol.message import persistent
from broker_sched.protocol.notices import JOB, KEPT_SECONDS, QUEUE, RUN, Notice, Notices
from broker_sched.protocol.requests import Cancelled, PickJob
from broker_sched.store.queries import job_status as reading
from broker_sched.store.schema import jobs, notices
from broker_sched.store.sql import Bulk, Row, among, chunks, each

KEY = "key"
CAUSE = "it was cancelled"

_SAFELY_AHEAD = 10

IN_THE_STORE = (State.SCHEDULED, State.WAITING)
IN_THE_BROKER = (State.QUEUED, State.RETRYING)

_remember = Bulk(
    notices,
    on_conflict=lambda insert: insert.on_conflict_do_update(
        index_elements=["kind", "name"],
        set_={name: insert.excluded[name] for name in ("version", "is_on", "made_at")},
    ),
)
_versions = sa.select(notices.c.kind, notices.c.name, notices.c.version).where(
    notices.c.kind == sa.bindparam("which"), among(notices.c.name)
)


def cancel_job(turn: UnitOfWork, pick: PickJob) -> Cancelled:
    row = reading.find(turn.connection, pick)
    if row is None:  # The cancel may have overtaken the submit.
        announce(
            turn, Notice(JOB, pick.id) if pick.id else Notice(KEY, key_name(pick.task, pick.key))
        )
        return Cancelled("pending", None)
    if State(row.state).is_final and row.phase >= PHASE_DEAD_LETTER:
        return Cancelled("already_finished", row.id)
    cancel_unfinished(turn, [row])
    if row.state in IN_THE_STORE:
        return Cancelled("cancelled", row.id)
    return Cancelled("already_started" if row.state == State.RUNNING else "pending", row.id)


def cancel_unfinished(turn: UnitOfWork, rows: Sequence[Row]) -> None:
    stored = [row.id for row in rows if row.state in IN_THE_STORE]
    release.end(turn, stored, State.CANCELLED, Reason.CANCELLED, CAUSE)
    announce(turn, *(Notice(JOB, r.id, r.generation) for r in rows if r.state not in IN_THE_STORE))
    cancel_provisionally(turn, [row.id for row in rows if row.state in IN_THE_BROKER])


def cancel_provisionally(turn: UnitOfWork, ids: Sequence[str]) -> None:
    """The row ranks low enough that a worker's word on the job replaces this."""
    connection = turn.connection
    retrying = among(jobs.c.id), jobs.c.state == str(State.RETRYING)
    asleep = sa.select(jobs.c.id).where(*retrying, jobs.c.retry_at > turn.now + _SAFELY_AHEAD)
    far_off = {job_id for (job_id,) in each(connection, asleep, ids)}
    # What waits in the retry ladder is the next attempt.
    following = jobs.update().values(attempt=jobs.c.attempt + 1, phase=0, started_at=None)
    each(connection, following.where(*retrying, jobs.c.phase == PHASE_ENDED), ids)
    # The notice will be there first, so its run or schedule need not wait out the backoff.
    release.end(turn, far_off, State.CANCELLED, Reason.CANCELLED, CAUSE, phase=PHASE_DEAD_LETTER)
    ids = [job_id for job_id in ids if job_id not in far_off]
    error = failure(Reason.CANCELLED, CAUSE).error
    assert error is not None
    values = {"state": str(State.CANCELLED), "finished_at": turn.now, "retry_at": None}
    values |= {"reason": str(Reason.CANCELLED), "error_type": error.type}
    statement = jobs.update().where(among(jobs.c.id)).values(**values, error=codec.encode(error))
    each(turn.connection, statement, ids)
    turn.ended += ids


def set_paused(turn: UnitOfWork, queue: str, is_paused: bool) -> None:
    last = versions(turn, [(QUEUE, queue)]).get((QUEUE, queue), 0)
    # By the time too, since the stream may hold notices from an earlier database.
    announce(turn, Notice(QUEUE, queue, max(last + 1, int(turn.now * 1000)), is_paused))


def announce(turn: UnitOfWork, *news: Notice) -> None:
    _remember.run(turn.connection, [(n.kind, n.name, n.version, n.is_on, turn.now) for n in news])
    _tell_workers(turn, news)


def repeat_notices(turn: UnitOfWork) -> None:
    """Forgets the cancels that are done with, and repeats the rest before the stream drops them."""
    # Also after a retry, since the cancelled message may still be ahead of the new one.
    may_come = (jobs.c.phase < PHASE_ENDED) | (jobs.c.state == str(State.RETRYING))
    matters = sa.or_(
        notices.c.kind == QUEUE,
        sa.and_(notices.c.kind == JOB, sa.exists().where(jobs.c.id == notices.c.name, may_come)),
        sa.and_(
            notices.c.kind == RUN, sa.exists().where(jobs.c.run_id == notices.c.name, may_come)
        ),
    )
    old = notices.c.made_at < turn.now - KEPT_SECONDS
    turn.connection.execute(notices.delete().where(old, ~matters))
    kept = sa.select(notices.c.kind, notices.c.name, notices.c.version, notices.c.is_on)
    _tell_workers(turn, [Notice(*row) for row in turn.connection.execute(kept.where(matters))])


def versions(turn: UnitOfWork, names: Collection[tuple[str, str]]) -> dict[tuple[str, str], int]:
    return {
        (row.kind, row.name): row.version
        for which in {kind for kind, name in names if name}
        for row in each(
            turn.connection, _versions, [n for k, n in names if k == which], which=which
        )
    }


def key_name(task: str | None, key: str | None) -> str:
    return hashlib.sha256(codec.encode([task, key])).hexdigest()


def _tell_workers(turn: UnitOfWork, found: Sequence[Notice]) -> None:
    for chunk in chunks([notice for notice in found if notice.kind != KEY]):
        turn.messages.append(persistent(turn.names.notices, "", codec.encode(Notices(chunk))))
