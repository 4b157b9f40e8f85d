"""Tells all workers of cancels and pauses, and remembers them for jobs that arrive later."""

import hashlib
from collections.abc import Sequence

from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model import codec
from broker_sched.protocol.message import persistent
from broker_sched.protocol.notices import JOB, KEPT_SECONDS, QUEUE, RUN, Notice, Notices
from broker_sched.store.queries import notices
from broker_sched.store.queries.notices import Subject
from broker_sched.store.rows import PendingJob
from broker_sched.store.sql import chunks

_KEY = "key"
"""The kind of a cancel by key. Workers are not told, since such a job passes the server first."""


def announce(work: UnitOfWork, made: Sequence[Notice]) -> None:
    work.require_exclusive()  # Or a job that another server is admitting could miss its cancel.
    notices.save(work.connection, made, work.now)
    _send(work, made)


def cancel_of_key(task: str | None, key: str | None) -> Notice:
    return Notice(_KEY, hashlib.sha256(codec.encode([task, key])).hexdigest())


def cancelled_among(work: UnitOfWork, arrivals: Sequence[PendingJob]) -> set[str]:
    """The ids of the jobs whose cancel got to the server before they did."""
    subjects = {job.id: _subjects_of(job) for job in arrivals}
    versions = notices.versions(work.connection, {s for found in subjects.values() for s in found})
    if not versions:
        return set()
    return {
        job.id
        for job in arrivals
        if any(versions.get(subject, 0) >= job.generation for subject in subjects[job.id])
    }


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
    _send(work, [Notice(r.kind, r.name, r.version, r.is_on) for r in rows if r.matters])
    return (rows[-1].kind, rows[-1].name) if rows else None


def _subjects_of(job: PendingJob) -> list[Subject]:
    """The names under which a job may have been cancelled."""
    subjects = [(JOB, job.id)]
    if job.run_id:
        subjects.append((RUN, job.run_id))
    if job.key:
        subjects.append((_KEY, cancel_of_key(job.task, job.key).name))
    return subjects


def _send(work: UnitOfWork, made: Sequence[Notice]) -> None:
    for chunk in chunks([notice for notice in made if notice.kind != _KEY]):
        body = codec.encode(Notices(chunk, made_at=work.now))
        work.messages.append(persistent(work.names.notices, "", body))
