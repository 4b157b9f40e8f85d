"""Reads jobs for users. Every status passes through here, so this is where secrets are masked."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec
import sqlalchemy as sa

from broker_sched.model import codec
from broker_sched.model.errors import InvalidJob
from broker_sched.model.masking import mask, masked
from broker_sched.model.outcome import Error, Progress
from broker_sched.model.rank import PHASE_ENDED
from broker_sched.model.states import FINAL_STATES, State
from broker_sched.model.status import Attempt, JobStatus, JobSummary
from broker_sched.model.times import moment
from broker_sched.protocol.headers import trace_id
from broker_sched.protocol.requests import Finished, PickJob, Submitted
from broker_sched.settings import LARGEST_SIZE, MIB
from broker_sched.store.queries.jobs import find
from broker_sched.store.schema import aliases, failed_attempts, jobs
from broker_sched.store.sql import Connection, Row, in_chunk, run_in_chunks

MOST_ATTEMPTS = 50
_ANSWER_BYTES = 2 * MIB
_SUMMARY = [c for c in jobs.c if c.name not in ("needs", "properties", "result", "body")]

_states = sa.select(jobs.c.id, jobs.c.state).where(
    jobs.c.id.in_(sa.bindparam("ids", expanding=True))
)
_whole = jobs.select().where(jobs.c.id.in_(sa.bindparam("ids", expanding=True)))
_failures = (
    failed_attempts.select()
    .where(failed_attempts.c.job_id == sa.bindparam("id"))
    .order_by(failed_attempts.c.generation.desc(), failed_attempts.c.attempt.desc())
    .limit(MOST_ATTEMPTS)
)


def statuses(connection: Connection, ids: Sequence[str]) -> list[JobStatus]:
    """As many of these jobs as fit in one answer."""
    found, size = [], 0
    with connection.execute(_whole, {"ids": ids}) as rows:
        for row in rows:
            attempts = _attempts(connection, row)
            result = codec.decode(row.result) if row.result else None
            found.append(
                JobStatus(**_summary(row), result=result, attempts=attempts, job=_job(row.body))
            )
            size += len(row.result or b"") + len(row.body or b"") + len(codec.encode(attempts))
            if size > _ANSWER_BYTES:
                break
    return found


def status(connection: Connection, job_id: str) -> JobStatus | None:
    row = find(connection, PickJob(job_id))
    return None if row is None else statuses(connection, [row.id])[0]


def submitted(connection: Connection, ids: Sequence[str]) -> dict[str, Submitted]:
    """What became of each submit that the store knows. A duplicate leads to its key's holder."""
    holders = dict(run_in_chunks(connection, aliases.select().where(in_chunk(aliases.c.id)), ids))
    real_ids = {each: holders.get(each, each) for each in ids}
    query = sa.select(jobs.c.id, jobs.c.state).where(in_chunk(jobs.c.id))
    states = dict(run_in_chunks(connection, query, set(real_ids.values())))
    return {
        each: Submitted(real_id, State(states[real_id]))
        for each, real_id in real_ids.items()
        if real_id in states
    }


def finished(connection: Connection, ids: Sequence[str]) -> Finished:
    """Those of the jobs that are final, and the ids that the store lacks."""
    # PostgreSQL refuses a whole query over one such id, and so no job has it there.
    asked = [each for each in ids if "\0" not in each or connection.dialect.name == "sqlite"]
    states: dict[str, str] = dict(connection.execute(_states, {"ids": asked}).all())
    holders: dict[str, str] = {}
    if unknown := [job_id for job_id in asked if job_id not in states]:
        holders = dict(connection.execute(aliases.select().where(aliases.c.id.in_(unknown))).all())
    if holders:
        states.update(connection.execute(_states, {"ids": list(holders.values())}).all())
    final = [job_id for job_id, state in states.items() if state in FINAL_STATES]
    missing = [job_id for job_id in ids if job_id not in states and job_id not in holders]
    return Finished(statuses(connection, final) if final else [], missing, holders)


def summaries(connection: Connection, seqs: Sequence[int]) -> list[JobSummary]:
    """The lines of a listing, newest first and without tracebacks."""
    query = sa.select(*_SUMMARY).where(jobs.c.seq.in_(seqs)).order_by(jobs.c.seq.desc())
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
        **{name: getattr(row, name) for name in ("key", "run_id", "step", "schedule")},
        "run_at": _time(row.run_at),
        "expires_at": _time(row.expires_at),
        "retry_at": _time(row.retry_at),
        "trace_id": trace_id(row.traceparent),
        "progress": row.progress and msgspec.json.decode(row.progress, type=Progress),
    }


def _attempts(connection: Connection, row: Row) -> list[Attempt]:
    """The failed attempts, and the latest one if it has started and not failed."""
    attempts = []
    if (row.generation, row.attempt) != (1, 1) or row.reason is not None:
        failures = connection.execute(_failures, {"id": row.id}).all()
        attempts = [Attempt(state=State.FAILED, **_attempt_fields(f)) for f in reversed(failures)]
    was_interrupted = row.state == State.CANCELLED and row.phase == PHASE_ENDED
    has_not_failed = row.state in (State.RUNNING, State.SUCCEEDED) or was_interrupted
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
