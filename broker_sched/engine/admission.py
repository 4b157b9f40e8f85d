"""Takes in jobs that have a key, a time or limits.

The server may hear of a job twice, from the broker's copy and from a worker that passes it on, and
any message may be delivered again. It admits the job once.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from broker_sched.amqp.forwarding import pack_properties, unpack_properties
from broker_sched.engine import notices, release
from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model.continuation import JOB, Continuation, Kind, subject
from broker_sched.model.outcome import CANCELLED, Error
from broker_sched.model.rank import Rank
from broker_sched.model.states import State
from broker_sched.model.transitions import ADMIT, CANCEL, may_replace
from broker_sched.protocol.events import Event
from broker_sched.store.queries import jobs, keys, runs
from broker_sched.store.rows import PendingJob
from broker_sched.store.sql import Row


class _Duplicate(NamedTuple):
    """A submit whose key is taken, by another job or by the same one with another `reply_to`."""

    job: PendingJob
    holder_id: str


def admit(work: UnitOfWork, arrivals: Sequence[PendingJob]) -> None:
    if not arrivals:
        return
    originals, duplicates = _sort_by_key(work, arrivals)
    new = _not_admitted_before(work, originals)
    _detach_from_missing_runs(work, new)
    cancelled = notices.cancelled_among(work, new)
    apply(work, CANCEL, [job for job in new if job.id in cancelled], CANCELLED)
    apply(work, ADMIT, [job for job in new if job.id not in cancelled])
    _link_to_holders(work, duplicates)


def note_ended(work: UnitOfWork, ids: Collection[str]) -> None:
    """Has those answered who submitted the key of one of these jobs again, if it has ended."""
    work.todo += [
        Continuation(subject=subject(JOB, job_id), kind=Kind.ANSWER_DUPLICATES)
        for job_id in keys.with_reply_addresses(work.connection, ids)
    ]


def answer_duplicates(work: UnitOfWork, continuation: Continuation) -> None:
    if (row := keys.outcome_if_ended(work.connection, continuation.name)) is None:
        return
    event = Event(
        id=row.id,
        state=State(row.state),
        queue="",
        result=msgspec.Raw(row.result or b""),
        reason=row.reason,
        error=row.error and msgspec.json.decode(row.error, type=Error),
    )
    most = min(work.budget.slice_rows, 1 + work.budget.slice_bytes // (1 + len(event.result)))
    addresses = keys.take_reply_addresses(work.connection, row.id, most)
    for address in addresses:
        release.reply(work, event, address)
    work.budget.spend(len(addresses), len(addresses) * len(event.result))
    if len(addresses) == most:
        work.todo.append(continuation)


def _detach_from_missing_runs(work: UnitOfWork, arrivals: Sequence[PendingJob]) -> None:
    """After a restore, a step may come from a run that the store lacks. It goes on as a job."""
    known = runs.existing(work.connection, {job.run_id for job in arrivals if job.run_id})
    for job in arrivals:
        if job.run_id not in known:
            job.run_id = None


def _sort_by_key(
    work: UnitOfWork, arrivals: Sequence[PendingJob]
) -> tuple[list[PendingJob], list[_Duplicate]]:
    """The jobs that hold their key or have none, and the duplicates."""
    stored = keys.holders(work.connection, {job.key for job in arrivals if job.key is not None})
    holders = {(row.task, row.key): row for row in stored}
    originals, duplicates = [], []
    for job in arrivals:
        holder = job if job.key is None else holders.setdefault((job.task, job.key), job)
        if holder.id == job.id:
            originals.append(job)
        if holder is not job and (holder.id != job.id or _address(holder) != _address(job)):
            duplicates.append(_Duplicate(job, holder.id))
    return originals, duplicates


def _not_admitted_before(work: UnitOfWork, arrivals: Sequence[PendingJob]) -> list[PendingJob]:
    """For each job the arrival of the highest rank, if that is news to the store."""
    stored = {row.id: row for row in jobs.lock(work.connection, {job.id for job in arrivals})}
    new: dict[str, PendingJob] = {}
    for job in arrivals:
        if job.id in new:
            is_news = job.rank > new[job.id].rank
        else:
            is_news = job.id not in stored or _outranks(job, stored[job.id])
        if is_news:
            job.is_new = job.id not in stored
            new[job.id] = job
    return list(new.values())


def _outranks(job: PendingJob, row: Row) -> bool:
    if row.is_open is False and row.generation == job.generation:
        return False  # A second execution's retry must not reopen a job that has been closed.
    return may_replace(State(row.state), Rank(row.generation, row.attempt, row.phase), job.rank)


def _link_to_holders(work: UnitOfWork, duplicates: Sequence[_Duplicate]) -> None:
    """Makes each duplicate's id and `reply_to` lead to the job that holds its key."""
    aliases, addresses = [], []
    for job, holder_id in duplicates:
        if job.id != holder_id:
            aliases.append((job.id, holder_id))
        if address := _address(job):
            addresses.append((holder_id, address))
    keys.add_aliases(work.connection, aliases)
    keys.add_reply_addresses(work.connection, addresses)
    work.finished_ids += [alias for alias, _ in aliases]  # Who waits for it now knows its job.
    note_ended(work, {holder_id for holder_id, _ in addresses})


def _address(job: PendingJob | Row) -> bytes | None:
    """The job's `reply_to` and `correlation_id`, packed, if it asks for a reply."""
    if not job.properties:
        return None
    request = unpack_properties(job.properties)
    if not request.reply_to:
        return None
    return pack_properties({"reply_to": request.reply_to, "correlation_id": request.correlation_id})
