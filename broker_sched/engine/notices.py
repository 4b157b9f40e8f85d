"""Tells all workers of cancels and pauses, and remembers them for jobs that arrive later."""

import hashlib
from collections.abc import Sequence

from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model import codec
from broker_sched.model.keys import Point
from broker_sched.protocol.message import persistent
from broker_sched.protocol.notices import JOB, KEPT_SECONDS, MARKER, QUEUE, RUN, Notice, Notices
from broker_sched.store.queries import notices
from broker_sched.store.queries.notices import Subject
from broker_sched.store.rows import PendingJob
from broker_sched.store.sql import chunks

_KEY = "key"
"""The kind of a cancel by key. Workers are not told, since such a job passes the server first."""
_MOST_IN_A_MESSAGE = 100
"""So many fit into the smallest message that a broker must take, even with long ids."""


def announce(work: UnitOfWork, made: Sequence[Notice]) -> None:
    work.require_exclusive()  # Or a job that another server is admitting could miss its cancel.
    notices.save(work.connection, made, work.now)
    send(work, made)


def cancel_of_key(task: str | None, key: str | None) -> Notice:
    return Notice(_KEY, hashlib.sha256(codec.encode([task, key])).hexdigest())


def cancelled_among(work: UnitOfWork, arrivals: Sequence[PendingJob]) -> set[str]:
    """The ids of the jobs whose cancel got to the server before they did."""
    subjects = {job.id: _subjects_of(job) for job in arrivals}
    stored = notices.find(work.connection, {s for found in subjects.values() for s in found})
    if not stored:
        return set()

    def is_hit(job: PendingJob, subject: Subject) -> bool:
        if (notice := stored.get(subject)) is None or notice.version < job.generation:
            return False
        # A key that holds only for a time is meant to be used again.
        is_reused = subject[0] == _KEY and job.held_until < Point.REMOVAL
        return not is_reused or job.submitted_at <= notice.made_at

    return {job.id for job in arrivals if any(is_hit(job, each) for each in subjects[job.id])}


def set_queue_paused(work: UnitOfWork, queue: str, is_paused: bool) -> None:
    last = notices.versions(work.connection, [(QUEUE, queue)]).get((QUEUE, queue), 0)
    # The version follows the time too, since the stream may hold notices of an earlier database.
    version = max(last + 1, int(work.now * 1000))
    announce(work, [Notice(QUEUE, queue, version, is_paused)])


def repeat(work: UnitOfWork, after: Subject = ("", "")) -> Subject | None:
    """Forgets the cancels that are done with, and repeats the rest before the stream drops them.

    It handles one page, and returns where the next begins, if there is one.
    """
    rows = notices.page(work.connection, after, 2 * work.budget.slice_rows, work.now)
    done = [row for row in rows if not row.matters and row.made_at < work.now - KEPT_SECONDS]
    notices.remove(work.connection, [(row.kind, row.name) for row in done])
    send(work, [Notice(r.kind, r.name, r.version, r.is_on) for r in rows if r.matters])
    return (rows[-1].kind, rows[-1].name) if rows else None


def repeat_on_request(
    work: UnitOfWork, markers: Sequence[str], after: Subject = ("", "")
) -> Subject | None:
    """Sends what the stream would hold, and then the markers of the workers that have none.

    It handles one page, like `repeat`.
    """
    rows = notices.page(work.connection, after, 2 * work.budget.slice_rows, work.now)
    kept = [row for row in rows if row.matters or row.made_at > work.now - KEPT_SECONDS]
    send(work, [Notice(row.kind, row.name, row.version, row.is_on) for row in kept])
    if rows:
        return rows[-1].kind, rows[-1].name
    for marker in markers:
        send(work, [Notice(MARKER, marker)])
    return None


def _subjects_of(job: PendingJob) -> list[Subject]:
    """The names under which a job may have been cancelled."""
    subjects = [(JOB, job.id)]
    if job.run_id:
        subjects.append((RUN, job.run_id))
    if job.key:
        subjects.append((_KEY, cancel_of_key(job.task, job.key).name))
    return subjects


def send(work: UnitOfWork, made: Sequence[Notice]) -> None:
    """Tells the workers that are there now. To store a notice too, use `announce`."""
    for chunk in chunks([notice for notice in made if notice.kind != _KEY], _MOST_IN_A_MESSAGE):
        body = codec.encode(Notices(chunk, made_at=work.now))
        work.messages.append(persistent(work.names.notices, "", body))
