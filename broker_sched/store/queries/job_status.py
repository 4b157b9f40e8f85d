"""Reads jobs for users. Every status passes through here, so this is where secrets are masked."""

import contextlib
from collections.abc import Generator, Sequence
from datetime import datetime
from typing import Any

import msgspec
import sqlalchemy as sa

from broker_sched.model import codec
from broker_sched.model.errors import InvalidJob
from broker_sched.model.journal import EntryKind, read_suspension
from broker_sched.model.limits import name_in
from broker_sched.model.masking import mask, mask_text, masked
from broker_sched.model.outcome import Error, Progress
from broker_sched.model.rank import PHASE_ENDED
from broker_sched.model.states import FINAL_STATES, State
from broker_sched.model.status import Attempt, JobStatus, JobSummary
from broker_sched.model.times import moment
from broker_sched.protocol.headers import trace_id
from broker_sched.protocol.notices import JOB
from broker_sched.protocol.requests import Finished, PickJob, Submitted
from broker_sched.settings import LARGEST_SIZE, MIB
from broker_sched.store.prepared import CHUNK
from broker_sched.store.queries import entries, keys
from broker_sched.store.queries.jobs import find
from broker_sched.store.schema import (
    failed_attempts,
    jobs,
    journals,
    key_holds,
    lines,
    notices,
    runs,
)
from broker_sched.store.sql import Connection, Row, in_chunk, run_in_chunks, state_in

MOST_ATTEMPTS = 50
_ANSWER_BYTES = 2 * MIB
_SUMMARY = [c for c in jobs.c if c.name not in ("needs", "properties", "result", "body")]
_STOPPED_AT = (
    sa.select(lines.c.blocked_on).where(lines.c.name == jobs.c.blocked_on).label("limit_key")
)
_KEY = sa.func.coalesce(
    jobs.c.key, sa.select(key_holds.c.key).where(key_holds.c.job_id == jobs.c.id).scalar_subquery()
).label("its_key")
"""Also the key that a job has given up."""

_states = sa.select(jobs.c.id, jobs.c.state).where(in_chunk(jobs.c.id))
_HAS_JOURNAL = sa.exists().where(journals.c.job_id == jobs.c.id).label("has_journal")
_PARENT = entries.parent_of(EntryKind.JOB, jobs.c.id)
_WAS_TOLD_TO_STOP = sa.case(
    (state_in(jobs.c.state, sorted(FINAL_STATES)), False),
    else_=sa.or_(
        sa.exists().where(
            journals.c.job_id == jobs.c.id, journals.c.cancelled_in >= jobs.c.generation
        ),
        sa.exists().where(
            notices.c.kind == JOB,
            notices.c.name == jobs.c.id,
            notices.c.version >= jobs.c.generation,
        ),
        sa.exists().where(runs.c.id == jobs.c.run_id, runs.c.verdict == str(State.CANCELLED)),
    ),
).label("is_cancelling")
_whole = sa.select(jobs, _STOPPED_AT, _KEY, _HAS_JOURNAL, _PARENT, _WAS_TOLD_TO_STOP).where(
    in_chunk(jobs.c.id)
)
_failures = (
    failed_attempts.select()
    .where(failed_attempts.c.job_id == sa.bindparam("id"))
    .order_by(failed_attempts.c.generation.desc(), failed_attempts.c.attempt.desc())
    .limit(MOST_ATTEMPTS)
)


def statuses(connection: Connection, ids: Sequence[str]) -> list[JobStatus]:
    """As many of these jobs as fit in one answer."""
    found, size = [], 0
    with contextlib.closing(_whole_rows(connection, ids)) as rows:
        for row in rows:
            attempts = _attempts(connection, row)
            result = codec.decode(row.result) if row.result else None
            found.append(
                JobStatus(
                    **_summary(row),
                    result=result,
                    attempts=attempts,
                    job=_job(row.body),
                    has_journal=row.has_journal,
                    parent_id=row.parent_id,
                    is_cancelling=bool(row.is_cancelling),
                )
            )
            size += len(row.result or b"") + len(row.body or b"") + len(codec.encode(attempts))
            if size > _ANSWER_BYTES:
                break
    return found


def _whole_rows(connection: Connection, ids: Sequence[str]) -> Generator[Row, None, None]:
    """Several rows are fetched only as they are needed, since each may be large."""
    if len(ids) == 1:
        yield from run_in_chunks(connection, _whole, ids)
        return
    with connection.execute(_whole, {CHUNK: list(ids)}) as rows:
        yield from rows


def status(connection: Connection, job_id: str) -> JobStatus | None:
    row = find(connection, PickJob(job_id))
    return None if row is None else statuses(connection, [row.id])[0]


def submitted(connection: Connection, ids: Sequence[str]) -> dict[str, Submitted]:
    """What became of each submit that the store knows. A duplicate leads to its key's holder.

    An unsure duplicate keeps its own id, since that may yet lead to another job.
    """
    links = {row.id: row for row in keys.aliases_of(connection, ids)}
    real_ids = {each: links[each].job_id if each in links else each for each in ids}
    states = dict(run_in_chunks(connection, _states, set(real_ids.values())))
    unsure = {row.id for row in links.values() if row.heard_at is not None}
    return {
        each: Submitted(each if each in unsure else real_id, State(states[real_id]))
        for each, real_id in real_ids.items()
        if real_id in states
    }


def finished(connection: Connection, ids: Sequence[str]) -> Finished:
    """Those of the jobs that are final, and the ids that the store lacks."""
    # PostgreSQL refuses a whole query over one such id, and so no job has it there.
    asked = [each for each in ids if "\0" not in each or connection.dialect.name == "sqlite"]
    states: dict[str, str] = dict(run_in_chunks(connection, _states, asked))
    holders: dict[str, str] = {}
    if unknown := [job_id for job_id in asked if job_id not in states]:
        holders = {row.id: row.job_id for row in keys.aliases_of(connection, unknown)}
    if holders:
        states.update(run_in_chunks(connection, _states, set(holders.values())))
    final = [job_id for job_id, state in states.items() if state in FINAL_STATES]
    missing = [job_id for job_id in ids if job_id not in states and job_id not in holders]
    return Finished(statuses(connection, final) if final else [], missing, holders)


def summaries(connection: Connection, seqs: Sequence[int]) -> list[JobSummary]:
    """The rows of a listing, newest first and without tracebacks."""
    query = (
        sa.select(*_SUMMARY, _STOPPED_AT, _KEY)
        .where(jobs.c.seq.in_(seqs))
        .order_by(jobs.c.seq.desc())
    )
    found = [JobSummary(**_summary(row)) for row in connection.execute(query)]
    for summary in found:
        if summary.error is not None:
            summary.error.traceback = None
    return found


def _summary(row: Row) -> dict[str, Any]:
    return _attempt_fields(row) | {
        "id": row.id,
        "state": State(row.state),
        "task": row.task,
        "queue": row.queue,
        "priority": row.priority,
        "submitted_at": _time(row.submitted_at),
        "key": row.its_key,
        **{name: getattr(row, name) for name in ("run_id", "step", "schedule")},
        "run_at": _time(row.run_at),
        "expires_at": _time(row.expires_at),
        "retry_at": _time(row.retry_at),
        "trace_id": trace_id(row.traceparent),
        "progress": row.progress and _progress(row.progress),
        "waiting_for": _waiting_for(row) if row.state == State.WAITING else None,
    }


def _waiting_for(row: Row) -> str | None:
    if row.suspension:
        return read_suspension(row.suspension).waiting_for
    if row.turn is not None:
        return "turn"
    if row.blocked_on is not None:  # A new wait queue has no row until its limit is looked at.
        return f"limit {name_in(row.limit_key)}" if row.limit_key else "limit"
    if row.run_id is not None:
        return "parents" if row.item is None else "max_parallel"
    return None if row.schedule is None else "earlier tick"


def _attempts(connection: Connection, row: Row) -> list[Attempt]:
    """The failed attempts, and the latest one if it has started and not failed."""
    attempts = []
    if (row.generation, row.attempt) != (1, 1) or row.reason is not None:
        failures = connection.execute(_failures, {"id": row.id}).all()
        attempts = [Attempt(state=State.FAILED, **_attempt_fields(f)) for f in reversed(failures)]
    was_interrupted = row.state == State.CANCELLED and row.phase == PHASE_ENDED
    has_not_failed = row.state in (State.RUNNING, State.SUCCEEDED, State.SKIPPED) or was_interrupted
    if row.picked_at and row.started_at and has_not_failed:
        # An attempt that ran twice may have failed once: its first outcome stands.
        attempts = [
            a for a in attempts if (a.generation, a.attempt) < (row.generation, row.attempt)
        ]
        attempts.append(Attempt(state=State(row.state), **_attempt_fields(row)))
    return attempts[-MOST_ATTEMPTS:]


def _attempt_fields(row: Row) -> dict[str, Any]:
    return {
        "generation": row.generation,
        "attempt": row.attempt,
        "worker": row.worker,
        "picked_at": _time(row.picked_at),
        "started_at": _time(row.started_at),
        "finished_at": _time(row.finished_at),
        "reason": row.reason,
        "error": row.error and read_error(row.error),
    }


def read_error(stored: bytes) -> Error:
    return masked(msgspec.json.decode(stored, type=Error))


def _progress(stored: bytes) -> Progress:
    progress = msgspec.json.decode(stored, type=Progress)
    progress.message = progress.message and mask_text(progress.message)
    return progress


def _job(body: bytes | None) -> dict[str, Any] | None:
    """The job as it was submitted, masked, if its body is a JSON object."""
    try:
        codec.check_limits(body := codec.without_bom(body or b""), "job", LARGEST_SIZE)
        job = codec.decode(body)
    except (InvalidJob, ValueError, RecursionError):
        return None
    return mask(job) if isinstance(job, dict) else None


def _time(seconds: float | None) -> datetime | None:
    return None if seconds is None else moment(seconds)
