"""Takes in jobs that have a key, a time or limits. A job may come any number of times."""

import math
from collections.abc import Sequence

import msgspec
import sqlalchemy as sa

from broker_sched.amqp.forwarding import pack_properties, unpack_properties
from broker_sched.engine import cancel as cancelling
from broker_sched.engine import release
from broker_sched.engine.release import PendingJob
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model.outcome import Error
from broker_sched.model.states import Reason, State
from broker_sched.protocol import notices
from broker_sched.protocol.events import PHASE_DEAD_LETTER
from broker_sched.store.schema import aliases, askers, jobs
from broker_sched.store.sql import Bulk, Row, among, each, skip_existing

_ranks = sa.select(
    *(jobs.c[n] for n in ("id", "generation", "attempt", "phase", "state", "is_open"))
)
_ranks = _ranks.where(among(jobs.c.id))
_keyed = sa.select(jobs.c.task, jobs.c.key, jobs.c.id, jobs.c.properties).where(
    among(jobs.c.key), jobs.c.key.is_not(None)
)
_aliases = Bulk(aliases, on_conflict=skip_existing)
_askers = Bulk(askers, on_conflict=skip_existing)
_aliases_of = sa.select(aliases.c.id).where(among(aliases.c.job_id))
_waiting_askers = (
    sa.select(askers.c.address, jobs.c.id, jobs.c.state, jobs.c.reason, jobs.c.error, jobs.c.result)
    .join_from(askers, jobs, askers.c.job_id == jobs.c.id)
    .where(among(askers.c.job_id), jobs.c.phase >= PHASE_DEAD_LETTER)
)


def admit(turn: UnitOfWork, arrivals: Sequence[PendingJob]) -> None:
    connection = turn.connection
    ranks = {row.id: _rank(row) for row in each(connection, _ranks, {a.id for a in arrivals})}
    keys = {a.key for a in arrivals if a.key is not None}
    firsts = {(r.task, r.key): (r.id, r.properties) for r in each(connection, _keyed, keys)}
    fresh: dict[str, PendingJob] = {}
    duplicates = []
    for job in arrivals:
        if job.key is not None:
            first, properties = firsts.setdefault((job.task, job.key), (job.id, job.properties))
            if first != job.id or _address(properties) != _address(job.properties):
                duplicates.append((job, first))
            if first != job.id:
                continue
        if (rank := (job.generation, job.attempt, job.phase)) > ranks.get(job.id, ()):
            ranks[job.id], fresh[job.id] = rank, job
    cancelled = _cancelled_meanwhile(turn, list(fresh.values()))
    release.write(turn, [fresh.pop(job_id) for job_id in cancelled])
    release.end(turn, cancelled, State.CANCELLED, Reason.CANCELLED, cancelling.CAUSE)
    release.advance(turn, list(fresh.values()))
    if duplicates:
        _lead_to_first(turn, duplicates)


def tell_duplicates(turn: UnitOfWork, ids: Sequence[str]) -> None:
    """Answers those who submitted the key of one of these jobs again, if it has ended."""
    turn.ended += [alias for (alias,) in each(turn.connection, _aliases_of, ids)]
    answered = set()
    for r in each(turn.connection, _waiting_askers, ids):
        error = r.error and msgspec.json.decode(r.error, type=Error)
        release.answer(turn, r.address, r.id, State(r.state), r.reason, error, r.result)
        answered.add(r.id)
    each(turn.connection, askers.delete().where(among(askers.c.job_id)), answered)


def _rank(row: Row) -> tuple[float, ...]:
    """A second execution's retry must not reopen a job whose end has had its consequences."""
    if row.state == State.SUCCEEDED or row.is_open is False:
        return row.generation, math.inf
    return row.generation, row.attempt, row.phase


def _lead_to_first(turn: UnitOfWork, duplicates: list[tuple[PendingJob, str]]) -> None:
    _aliases.run(turn.connection, [(job.id, first) for job, first in duplicates if job.id != first])
    addresses = [(first, _address(job.properties)) for job, first in duplicates]
    _askers.run(turn.connection, [entry for entry in addresses if entry[1]])
    tell_duplicates(turn, list({first for _, first in duplicates}))


def _cancelled_meanwhile(turn: UnitOfWork, arrivals: list[PendingJob]) -> list[str]:
    """A cancel may have overtaken its submit, or have come while a worker passed the job on."""
    names = {
        job.id: [
            (notices.JOB, job.id),
            (notices.RUN, job.run_id or ""),
            (cancelling.KEY, cancelling.key_name(job.task, job.key) if job.key else ""),
        ]
        for job in arrivals
    }
    versions = cancelling.versions(turn, {name for found in names.values() for name in found})
    return [
        job.id
        for job in arrivals
        if versions and any(versions.get(name, 0) >= job.generation for name in names[job.id])
    ]


def _address(properties: bytes | None) -> bytes | None:
    if not properties or not (asked := unpack_properties(properties)).reply_to:
        return None
    return pack_properties({"reply_to": asked.reply_to, "correlation_id": asked.correlation_id})
