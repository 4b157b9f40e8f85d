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


def repeat(work: UnitOfWork) -> None:
    """Forgets the cancels that are done with, and repeats the rest before the stream drops them."""
    notices.remove_unneeded_before(work.connection, work.now - KEPT_SECONDS)
    _send(work, notices.still_needed(work.connection))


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
        work.messages.append(persistent(work.names.notices, "", codec.encode(Notices(chunk))))
