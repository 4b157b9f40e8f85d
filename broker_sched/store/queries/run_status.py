"""Reading runs and queues. Like `reading`, it masks secrets."""

import collections
from typing import Any

import sqlalchemy as sa

from broker_sched.engine import release
from broker_sched.model import codec
from broker_sched.model.errors import JobNotFound
from broker_sched.model.masking import mask
from broker_sched.model.states import State
from broker_sched.model.status import RunStatus, RunSummary, StepStatus
from broker_sched.model.times import moment
from broker_sched.model.workflow import job_id
from broker_sched.protocol.headers import trace_id
from broker_sched.protocol.notices import QUEUE
from broker_sched.protocol.requests import GetRun, ListRuns, RunPage
from broker_sched.settings import MIB
from broker_sched.store.queries import job_status
from broker_sched.store.schema import jobs, notices, runs, steps
from broker_sched.store.sql import Row, among, each

_ANSWER_BYTES = 4 * MIB
_STORED = [name for name in RunSummary.__struct_fields__ if name in runs.c]
_SUMMARY = [runs.c[name] for name in ("seq", "traceparent", *_STORED)]


def run_summary(connection: sa.Connection, run_id: str) -> RunSummary:
    if row := connection.execute(sa.select(*_SUMMARY).where(runs.c.id == run_id)).first():
        return RunSummary(**_summary(row))
    raise JobNotFound(f"there is no run {run_id!r}")


def run_status(connection: sa.Connection, wanted: GetRun) -> RunStatus:
    if (run := connection.execute(runs.select().where(runs.c.id == wanted.id)).first()) is None:
        raise JobNotFound(f"there is no run {wanted.id!r}")
    by_state = sa.select(jobs.c.state, sa.func.count()).where(jobs.c.run_id == run.id)
    counts = {state: count for state, count in connection.execute(by_state.group_by(jobs.c.state))}  # noqa: C416
    found, cursor = _steps(connection, wanted) if wanted.limit else ([], None)
    params, meta = mask(codec.decode(run.params)), mask(codec.decode(run.meta))
    return RunStatus(
        **_summary(run), params=params, meta=meta, counts=counts, steps=found, cursor=cursor
    )


def run_page(connection: sa.Connection, wanted: ListRuns) -> RunPage:
    """Newest first."""
    query = sa.select(*_SUMMARY).order_by(runs.c.seq.desc()).limit(wanted.limit + 1)
    for name in ("name", "state", "schedule"):
        if (value := getattr(wanted, name)) is not None:
            query = query.where(runs.c[name] == str(value))
    if wanted.cursor is not None:
        query = query.where(runs.c.seq < int(wanted.cursor))
    rows = connection.execute(query).all()
    cursor = str(rows[-2].seq) if len(rows) > wanted.limit else None
    return RunPage([RunSummary(**_summary(row)) for row in rows[: wanted.limit]], cursor)


def paused_queues(connection: sa.Connection) -> set[str]:
    query = sa.select(notices.c.name).where(notices.c.kind == QUEUE, notices.c.is_on)
    return set(connection.scalars(query))


def _summary(row: Row) -> dict[str, Any]:
    return {name: getattr(row, name) for name in _STORED} | {
        "trace_id": trace_id(row.traceparent),
        "state": State(row.state),
        "submitted_at": moment(row.submitted_at),
        "finished_at": row.finished_at and moment(row.finished_at),
    }


def _steps(connection: sa.Connection, wanted: GetRun) -> tuple[list[StepStatus], str | None]:
    start = int(wanted.cursor or 0)
    query = sa.select(steps.c.name, steps.c.level, steps.c.parents).where(
        steps.c.run_id == wanted.id, steps.c.position >= min(start, 2**30)
    )
    rows = connection.execute(query.order_by(steps.c.position).limit(wanted.limit + 1)).all()
    page = {job_id(wanted.id, row.name): row for row in rows[: wanted.limit]}
    size = sa.func.length(jobs.c.result) if wanted.results else sa.literal(0)
    sizes = dict(each(connection, sa.select(jobs.c.id, size).where(among(jobs.c.id)), page))
    ids = release.within_memory(
        ((its, (sizes.get(its) or 0) + len(row.parents) + 2500) for its, row in page.items()),
        _ANSWER_BYTES,
    )
    columns = [jobs.c[name] for name in ("id", "task", "state", "reason", "error")]
    result = jobs.c.result if wanted.results else sa.null().label("result")
    own = {
        r.id: r for r in each(connection, sa.select(*columns, result).where(among(jobs.c.id)), ids)
    }
    items: collections.defaultdict[str, dict[str, int]] = collections.defaultdict(dict)
    by_step = sa.select(jobs.c.step, jobs.c.state, sa.func.count()).group_by(
        jobs.c.state, jobs.c.step
    )
    by_step = by_step.where(jobs.c.run_id == wanted.id, jobs.c.state.in_(map(str, State)))
    names = [page[its].name for its in ids]
    for name, state, count in each(
        connection, by_step.where(among(jobs.c.step), jobs.c.item >= 0), names
    ):
        items[name][state] = count
    found = [_step(page[its], its, own.get(its), items.get(page[its].name)) for its in ids]
    return found, str(start + len(found)) if len(rows) > len(found) else None


def _step(step: Row, its_id: str, job: Row | None, items: dict[str, int] | None) -> StepStatus:
    place = {"name": step.name, "job_id": its_id, "level": step.level, "items": items}
    place["after"] = codec.decode(step.parents)
    if job is None:  # Its dead letter was purged.
        return StepStatus(**place, task=None, state=State.FAILED)
    error = job.error and job_status.read_error(job.error)
    if error:
        error.traceback = None
    result = job.result and codec.decode(job.result)
    return StepStatus(
        **place,
        task=job.task,
        state=State(job.state),
        reason=job.reason,
        error=error,
        result=result,
    )
