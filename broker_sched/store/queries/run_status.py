"""Reads runs for users. Like `job_status`, it masks secrets."""

import collections
from typing import Any

import sqlalchemy as sa

from broker_sched.model import codec
from broker_sched.model.errors import JobNotFound
from broker_sched.model.journal import EntryKind
from broker_sched.model.masking import mask
from broker_sched.model.states import State
from broker_sched.model.status import RunStatus, RunSummary, StepStatus
from broker_sched.model.times import moment
from broker_sched.model.workflow import job_id
from broker_sched.protocol.headers import trace_id
from broker_sched.protocol.requests import GetRun, ListRuns, RunPage
from broker_sched.settings import MIB
from broker_sched.store.queries import entries, job_status
from broker_sched.store.schema import jobs, runs, steps
from broker_sched.store.sql import (
    Connection,
    Row,
    columns,
    ids_within,
    in_chunk,
    run_in_chunks,
    state_in,
)

_ANSWER_BYTES = 4 * MIB
_STEP_BYTES = 2500
"""The most that a step's status takes without its parents and result."""
_STORED = [name for name in RunSummary.__struct_fields__ if name in runs.c]
_SUMMARY = [runs.c[name] for name in ("seq", "traceparent", *_STORED)]


def summary(connection: Connection, run_id: str) -> RunSummary:
    if row := connection.execute(sa.select(*_SUMMARY).where(runs.c.id == run_id)).first():
        return RunSummary(**_summary(row))
    raise JobNotFound(f"there is no run {run_id!r}")


def status(connection: Connection, wanted: GetRun) -> RunStatus:
    query = sa.select(runs, entries.parent_of(EntryKind.RUN, runs.c.id))
    if (run := connection.execute(query.where(runs.c.id == wanted.id)).first()) is None:
        raise JobNotFound(f"there is no run {wanted.id!r}")
    by_state = sa.select(jobs.c.state, sa.func.count()).where(jobs.c.run_id == run.id)
    counts = dict(connection.execute(by_state.group_by(jobs.c.state)).all())
    found, cursor = _steps(connection, wanted) if wanted.limit else ([], None)
    params, meta = mask(codec.decode(run.params)), mask(codec.decode(run.meta))
    return RunStatus(
        **_summary(run),
        params=params,
        meta=meta,
        counts=counts,
        steps=found,
        cursor=cursor,
        parent_id=run.parent_id,
        is_cancelling=run.state == State.RUNNING and run.verdict == State.CANCELLED,
    )


def page(connection: Connection, wanted: ListRuns) -> RunPage:
    """A page of runs, newest first."""
    query = sa.select(*_SUMMARY).order_by(runs.c.seq.desc()).limit(wanted.limit + 1)
    for name in ("name", "state", "schedule"):
        if (value := getattr(wanted, name)) is not None:
            query = query.where(runs.c[name] == str(value))
    if wanted.ids is not None:
        query = query.where(runs.c.id.in_(wanted.ids))
    if wanted.cursor is not None:
        query = query.where(runs.c.seq < int(wanted.cursor))
    rows = connection.execute(query).all()
    cursor = str(rows[-2].seq) if len(rows) > wanted.limit else None
    return RunPage([RunSummary(**_summary(row)) for row in rows[: wanted.limit]], cursor)


def _summary(row: Row) -> dict[str, Any]:
    return {name: getattr(row, name) for name in _STORED} | {
        "trace_id": trace_id(row.traceparent),
        "state": State(row.state),
        "submitted_at": moment(row.submitted_at),
        "finished_at": row.finished_at and moment(row.finished_at),
    }


def _steps(connection: Connection, wanted: GetRun) -> tuple[list[StepStatus], str | None]:
    """A page of the run's steps, and the cursor of the next."""
    start = int(wanted.cursor or 0)
    query = sa.select(steps.c.name, steps.c.level, steps.c.parents).where(
        steps.c.run_id == wanted.id, steps.c.position >= min(start, 2**30)
    )
    rows = connection.execute(query.order_by(steps.c.position).limit(wanted.limit + 1)).all()
    by_job_id = {job_id(wanted.id, row.name): row for row in rows[: wanted.limit]}
    ids = _ids_that_fit(connection, by_job_id, with_results=wanted.results)

    result = jobs.c.result if wanted.results else sa.null().label("result")
    job_query = sa.select(*columns(jobs, "id", "task", "state", "reason", "error"), result)
    job_rows = run_in_chunks(connection, job_query.where(in_chunk(jobs.c.id)), ids)
    its_jobs = {row.id: row for row in job_rows}
    items = item_counts(connection, wanted.id, [by_job_id[each].name for each in ids])
    found = []
    for each in ids:
        step = by_job_id[each]
        found.append(_step_status(step, each, its_jobs.get(each), items.get(step.name)))
    return found, str(start + len(found)) if len(rows) > len(found) else None


def _ids_that_fit(
    connection: Connection, by_job_id: dict[str, Row], *, with_results: bool
) -> list[str]:
    """The job ids of as many of the first steps as one answer can hold."""
    result_sizes = {}
    if with_results:
        query = sa.select(jobs.c.id, sa.func.length(jobs.c.result)).where(in_chunk(jobs.c.id))
        result_sizes = dict(run_in_chunks(connection, query, by_job_id))
    sizes = [
        (each, (result_sizes.get(each) or 0) + len(step.parents) + _STEP_BYTES)
        for each, step in by_job_id.items()
    ]
    return ids_within(sizes, _ANSWER_BYTES)


def item_counts(
    connection: Connection, run_id: str, names: list[str] | None = None
) -> dict[str, dict[str, int]]:
    """For each step, or each named one, that has fanned out: its items' count by state."""
    query = (
        sa.select(jobs.c.step, jobs.c.state, sa.func.count())
        .where(jobs.c.run_id == run_id, state_in(jobs.c.state, State))
        .where(jobs.c.item >= 0)
        .group_by(jobs.c.state, jobs.c.step)
    )
    counts: dict[str, dict[str, int]] = collections.defaultdict(dict)
    if names is None:
        rows = list(connection.execute(query))
    else:
        rows = run_in_chunks(connection, query.where(in_chunk(jobs.c.step)), names)
    for name, state, count in rows:
        counts[name][state] = count
    return counts


def _step_status(
    step: Row, its_job_id: str, job: Row | None, items: dict[str, int] | None
) -> StepStatus:
    status = StepStatus(
        name=step.name,
        job_id=its_job_id,
        task=None,
        state=State.FAILED,  # Only a dead letter can be purged from a run.
        level=step.level,
        after=codec.decode(step.parents),
        items=items,
    )
    if job is not None:
        status.task, status.state, status.reason = job.task, State(job.state), job.reason
        status.result = job.result and codec.decode(job.result)
        if job.error:
            status.error = job_status.read_error(job.error)
            status.error.traceback = None
    return status
