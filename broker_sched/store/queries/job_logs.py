"""What jobs have logged, and which of their starts were cut short."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from broker_sched.model import codec
from broker_sched.model.job_log import Line, Log
from broker_sched.model.masking import mask_text
from broker_sched.model.rank import PHASE_DEAD_LETTER, restarts_in
from broker_sched.model.states import State
from broker_sched.model.status import AttemptLog, LogLine
from broker_sched.model.times import moment
from broker_sched.protocol.requests import PickJob
from broker_sched.store.queries.jobs import find
from broker_sched.store.rows import Report
from broker_sched.store.schema import job_logs, jobs
from broker_sched.store.sql import (
    BulkInsert,
    Connection,
    Row,
    columns,
    in_chunk,
    overwrite,
    run_in_chunks,
    unindexed,
)

MOST_KEPT = 20
"""For each job. A durable function starts again after each wait, any number of times."""

_ORDER = columns(job_logs, "generation", "attempt", "restarts")
_of_job = job_logs.c.job_id == sa.bindparam("job")
_newest = job_logs.select().where(_of_job).order_by(*map(sa.desc, _ORDER)).limit(MOST_KEPT)
_remove_oldest = job_logs.delete().where(
    _of_job, sa.tuple_(*_ORDER).not_in(_newest.with_only_columns(*_ORDER).correlate(None))
)
_save = BulkInsert(
    job_logs,
    on_conflict=lambda insert: insert.on_conflict_do_update(
        index_elements=list(job_logs.primary_key),
        set_={name: insert.excluded[name] for name in ("written", "log")},
        where=insert.excluded.written > job_logs.c.written,
    ),
)
_mark_interrupted = BulkInsert(job_logs, on_conflict=overwrite("was_interrupted"))
_started = sa.select(
    *columns(jobs, "id", "state", "generation", "attempt", "phase", "worker", "started_at")
).where(
    in_chunk(jobs.c.id),
    unindexed(jobs.c.state).in_([str(State.RUNNING), str(State.QUEUED)]),
    jobs.c.started_at.is_not(None),
    jobs.c.phase < PHASE_DEAD_LETTER,
)


def add(connection: Connection, reports: Sequence[Report]) -> None:
    """Stores the logs that these reports carry, unless a later one is stored."""
    rows: dict[tuple[str, int, int, int], tuple[Any, ...]] = {}
    logged = [(report, report.event.log) for report in reports if report.event.log is not None]
    for report, log in sorted(logged, key=lambda pair: pair[1].written):
        event = report.event
        key = event.id, event.generation, event.attempt, event.restarts
        rows[key] = report.worker, event.started_at, False, log.written, codec.encode(log)
    _write(connection, _save, rows)


def note_interruptions(connection: Connection, handed_back: Collection[Report]) -> None:
    """Keeps the start that each job's row shows, before the report of its hand-back wipes it."""
    ranks = {report.event.id: report.rank for report in handed_back}
    rows = {
        (job.id, *_start_of(job)): (job.worker, job.started_at, True, 0, None)
        for job in run_in_chunks(connection, _started, ranks)
        if (job.generation, job.attempt, job.phase) < ranks[job.id]
    }
    _write(connection, _mark_interrupted, rows)


def _write(
    connection: Connection, insert: BulkInsert, rows: dict[tuple[str, int, int, int], Any]
) -> None:
    insert.run(connection, [key + rows[key] for key in sorted(rows)])
    if many := [{"job": job_id} for job_id, *counters in rows if sum(counters) > MOST_KEPT]:
        connection.execute(_remove_oldest, many)


def read(connection: Connection, job_id: str) -> list[AttemptLog] | None:
    """A job's logs, masked and oldest first. None if there is no such job."""
    if (job := find(connection, PickJob(job_id))) is None:
        return None
    rows = connection.execute(_newest, {"job": job.id})
    found = {(row.generation, row.attempt, row.restarts): _attempt_log(row) for row in rows}
    # Only the loss of its worker leaves a job queued with a start time. Nobody has reported it yet.
    for row in run_in_chunks(connection, _started, [job.id]):
        if row.state == State.QUEUED:
            found.setdefault(_start_of(row), _without_lines(row)).was_interrupted = True
    return [found[start] for start in sorted(found)]


def _start_of(job: Row) -> tuple[int, int, int]:
    return job.generation, job.attempt, restarts_in(job.phase)


def _without_lines(row: Row) -> AttemptLog:
    return AttemptLog(
        generation=row.generation,
        attempt=row.attempt,
        worker=row.worker,
        started_at=row.started_at and moment(row.started_at),
    )


def _attempt_log(row: Row) -> AttemptLog:
    found = _without_lines(row)
    found.was_interrupted = row.was_interrupted
    if row.log is not None:
        log = msgspec.json.decode(row.log, type=Log)
        found.lines = [_masked(line) for line in log.first + log.last]
        if log.omitted and log.last:
            found.lines[len(log.first)].omitted_before = log.omitted
    return found


def _masked(line: Line) -> LogLine:
    return LogLine(moment(line.at), line.level, line.logger, mask_text(line.message))
