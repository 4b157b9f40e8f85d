"""The cancels and pauses that a worker or a late submit must still hear of."""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from broker_sched.model.rank import PHASE_ENDED
from broker_sched.model.states import State
from broker_sched.protocol.notices import JOB, QUEUE, RUN, Notice
from broker_sched.store.schema import jobs, notices
from broker_sched.store.sql import (
    BulkInsert,
    Connection,
    columns,
    in_chunk,
    overwrite,
    run_in_chunks,
)

Subject = tuple[str, str]
"""A notice's kind and name."""

_save = BulkInsert(notices, on_conflict=overwrite("version", "is_on", "made_at"))
_versions = sa.select(notices.c.name, notices.c.version).where(
    notices.c.kind == sa.bindparam("its_kind"), in_chunk(notices.c.name)
)
# Also after a retry, since the cancelled message may still be ahead of the new one.
_may_reach_a_worker = (jobs.c.phase < PHASE_ENDED) | (jobs.c.state == str(State.RETRYING))
_still_matters = sa.or_(
    notices.c.kind == QUEUE,
    (notices.c.kind == JOB) & sa.exists().where(jobs.c.id == notices.c.name, _may_reach_a_worker),
    (notices.c.kind == RUN)
    & sa.exists().where(jobs.c.run_id == notices.c.name, _may_reach_a_worker),
)


def save(connection: Connection, made: Sequence[Notice], now: float) -> None:
    _save.run(connection, [(n.kind, n.name, n.version, n.is_on, now) for n in made])


def versions(connection: Connection, subjects: Collection[Subject]) -> dict[Subject, int]:
    """The version of the stored notice about each subject that has one."""
    found = {}
    for kind in {kind for kind, _ in subjects}:
        names = [name for its_kind, name in subjects if its_kind == kind]
        for row in run_in_chunks(connection, _versions, names, its_kind=kind):
            found[kind, row.name] = row.version
    return found


def still_needed(connection: Connection) -> list[Notice]:
    """All pauses, and the cancels of jobs that may yet reach a worker."""
    query = sa.select(*columns(notices, *Notice.__struct_fields__)).where(_still_matters)
    return [Notice(*row) for row in connection.execute(query)]


def remove_unneeded_before(connection: Connection, moment: float) -> None:
    connection.execute(notices.delete().where(notices.c.made_at < moment, ~_still_matters))


def paused_queues(connection: Connection) -> set[str]:
    query = sa.select(notices.c.name).where(notices.c.kind == QUEUE, notices.c.is_on)
    return set(connection.scalars(query))
