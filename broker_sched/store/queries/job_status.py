"""The one layer through which stored jobs are read, and so the one that masks secrets."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
import sqlalchemy as sa

from broker_sched.model import codec
from broker_sched.model.errors import InvalidJob
from broker_sched.model.masking import mask, masked
from broker_sched.model.outcome import Error, Progress
from broker_sched.model.states import FINAL_STATES, State
from broker_sched.model.status import Attempt, JobStatus, JobSummary
from broker_sched.protocol.events import PHASE_ENDED
from broker_sched.protocol.headers import trace_id
from broker_sched.protocol.requests import Finished, PickJob, Submitted
from broker_sched.settings import LARGEST_SIZE, MIB
from broker_sched.store.schema import aliases, failed_attempts, jobs
from broker_sched.store.sql import among, each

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


def statuses(connection: sa.Connection, ids: Sequence[str]) -> list[JobStatus]:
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


def status(connection: sa.Connection, job_id: str) -> JobStatus | None:
    row = find(connection, PickJob(job_id))
    return None if row is None else statuses(connection, [row.id])[0]


def body(connection: sa.Connection, job_id: str) -> bytes:
    """Unmasked, for plugins."""
    return connection.scalar(sa.select(jobs.c.body).where(jobs.c.id == job_id)) or b""


def find(connection: sa.Connection, pick: PickJob) -> Any:
    """A duplicate's id leads to the first job."""
    query = sa.select(jobs.c.id, jobs.c.state, jobs.c.generation, jobs.c.phase)
    if pick.id is None:
        return connection.execute(
            query.where(jobs.c.key == pick.key, jobs.c.task == pick.task)
        ).first()
    first = sa.select(aliases.c.job_id).where(aliases.c.id == pick.id).scalar_subquery()
    return connection.execute(query.where(jobs.c.id == sa.func.coalesce(first, pick.id))).first()


def submitted(connection: sa.Connection, ids: Sequence[str]) -> dict[str, Submitted]:
    firsts = dict(each(connection, aliases.select().where(among(aliases.c.id)), ids))
    query = sa.select(jobs.c.id, jobs.c.state).where(among(jobs.c.id))
    states = dict(each(connection, query, {firsts.get(its, its) for its in ids}))
    found = ((its, firsts.get(its, its)) for its in ids)
    return {its: Submitted(first, State(states[first])) for its, first in found if first in states}


def finished(connection: sa.Connection, ids: Sequence[str]) -> Finished:
    """Those of the jobs that are final, and the ids that the store lacks."""
    states: dict[str, str] = dict(connection.execute(_states, {"ids": ids}).all())
    firsts: dict[str, str] = {}
    if unknown := [job_id for job_id in ids if job_id not in states]:
        firsts = dict(connection.execute(aliases.select().where(aliases.c.id.in_(unknown))).all())
    if firsts:
        states.update(connection.execute(_states, {"ids": list(firsts.values())}).all())
    final = [job_id for job_id, state in states.items() if state in FINAL_STATES]
    missing = [job_id for job_id in unknown if job_id not in firsts]
    return Finished(statuses(connection, final) if final else [], missing, firsts)


def summaries(connection: sa.Connection, seqs: Sequence[int]) -> list[JobSummary]:
    """Newest first, and without tracebacks."""
    query = sa.select(*_SUMMARY).where(jobs.c.seq.in_(seqs)).order_by(jobs.c.seq.desc())
    found = [JobSummary(**_summary(row)) for row in connection.execute(query)]
    for summary in found:
        if summary.error is not None:
            summary.error.traceback = None
    return found


def _summary(row: Any) -> dict[str, Any]:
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


def _attempts(connection: sa.Connection, row: Any) -> list[Attempt]:
    attempts = []
    if (row.generation, row.attempt) != (1, 1) or row.reason is not None:
        failures = connection.execute(_failures, {"id": row.id}).all()
        attempts = [Attempt(state=State.FAILED, **_attempt_fields(f)) for f in reversed(failures)]
    if (
        row.picked_at
        and row.started_at
        and (
            row.state in (State.RUNNING, State.SUCCEEDED)
            or (row.state == State.CANCELLED and row.phase == PHASE_ENDED)
        )
    ):
        # An attempt that ran twice may have failed once: its first outcome stands.
        attempts = [
            a for a in attempts if (a.generation, a.attempt) < (row.generation, row.attempt)
        ]
        attempts.append(Attempt(state=State(row.state), **_attempt_fields(row)))
    return attempts[-MOST_ATTEMPTS:]


def _attempt_fields(row: Any) -> dict[str, Any]:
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
    try:
        codec.check_limits(body := codec.without_bom(body or b""), "job", LARGEST_SIZE)
        job = codec.decode(body)
    except (InvalidJob, ValueError, RecursionError):
        return None
    return mask(job) if isinstance(job, dict) else None


def _time(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
