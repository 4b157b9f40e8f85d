"""The cancels and pauses that a worker or a late submit must still hear of."""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from broker_sched.model.rank import PHASE_DEAD_LETTER, PHASE_ENDED
from broker_sched.model.states import State
from broker_sched.protocol.notices import JOB, QUEUE, RUN, Notice
from broker_sched.store.schema import jobs, notices
from broker_sched.store.sql import (
    BulkInsert,
    Connection,
    Row,
    columns,
    in_chunk,
    overwrite,
    run_in_chunks,
)

Subject = tuple[str, str]
"""A notice's kind and name."""

_save = BulkInsert(notices, on_conflict=overwrite("version", "is_on", "made_at"))
_versions = sa.select(notices.c.name, notices.c.version, notices.c.made_at).where(
    notices.c.kind == sa.bindparam("its_kind"), in_chunk(notices.c.name)
)
_UNREPORTED_SECONDS = 30 * 86_400
"""How long a worker may still meet a job that the server has ended. A lost one never comes."""
_may_reach_a_worker = sa.or_(
    jobs.c.phase < PHASE_DEAD_LETTER,
    # Also after a retry, since the cancelled message may still be ahead of the new one.
    jobs.c.state == str(State.RETRYING),
    (jobs.c.phase < PHASE_ENDED) & (jobs.c.finished_at > sa.bindparam("ended_after")),
)
_still_matters = sa.or_(
    notices.c.kind == QUEUE,
    (notices.c.kind == JOB) & sa.exists().where(jobs.c.id == notices.c.name, _may_reach_a_worker),
    (notices.c.kind == RUN)
    & sa.exists().where(jobs.c.run_id == notices.c.name, _may_reach_a_worker),
)


def save(connection: Connection, made: Sequence[Notice], now: float) -> None:
    rows = {(n.kind, n.name): (n.kind, n.name, n.version, n.is_on, now) for n in made}
    _save.run(connection, list(rows.values()))


def versions(connection: Connection, subjects: Collection[Subject]) -> dict[Subject, int]:
    return {subject: row.version for subject, row in find(connection, subjects).items()}


def find(connection: Connection, subjects: Collection[Subject]) -> dict[Subject, Row]:
    """The version and time of the stored notice about each subject that has one."""
    found = {}
    for kind in {kind for kind, _ in subjects}:
        names = [name for its_kind, name in subjects if its_kind == kind]
        for row in run_in_chunks(connection, _versions, names, its_kind=kind):
            found[kind, row.name] = row
    return found


def page(connection: Connection, after: Subject, most: int, now: float) -> Sequence[Row]:
    """Notices in order. A pause `matters`, and so does a cancel that may yet reach a worker."""
    key = columns(notices, "kind", "name")
    query = sa.select(notices, _still_matters.label("matters")).where(sa.tuple_(*key) > after)
    values = {"ended_after": now - _UNREPORTED_SECONDS}
    return connection.execute(query.order_by(*key).limit(most), values).all()


def remove(connection: Connection, subjects: Collection[Subject]) -> None:
    for kind in {kind for kind, _ in subjects}:
        statement = notices.delete().where(notices.c.kind == kind, in_chunk(notices.c.name))
        run_in_chunks(connection, statement, [name for its, name in subjects if its == kind])


def paused_queues(connection: Connection) -> set[str]:
    query = sa.select(notices.c.name).where(notices.c.kind == QUEUE, notices.c.is_on)
    return set(connection.scalars(query))
