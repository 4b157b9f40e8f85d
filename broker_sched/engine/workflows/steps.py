"""Starts a run's steps: resolves their arguments, fans them out and gathers them."""

from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from broker_sched.engine import release
from broker_sched.engine.cancel import CAUSE
from broker_sched.engine.release import PendingJob
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import trace_links as run_traces
from broker_sched.model import codec, workflow
from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import Job
from broker_sched.model.states import Reason, State
from broker_sched.model.workflow import MOST_ITEMS, PARAM, RESULT, Step, job_id
from broker_sched.settings import MIB
from broker_sched.store.schema import jobs, runs, steps
from broker_sched.store.sql import Row, among, each

LARGEST_GATHER = 6 * MIB
LARGEST_FAN_OUT = 256 * MIB

read_step = msgspec.json.Decoder(Step).decode

_size = sa.func.coalesce(sa.func.sum(sa.func.length(jobs.c.result)), 0)
_sizes = sa.select(_size).where(among(jobs.c.id))
_results = sa.select(jobs.c.id, jobs.c.result).where(among(jobs.c.id))
_outcomes = sa.select(jobs.c.id, jobs.c.state, jobs.c.error).where(among(jobs.c.id))
_reasons = sa.select(jobs.c.reason).where(among(jobs.c.id))


def row_for(run: Row, name: str, job: Job, now: float, item: int | None = None) -> PendingJob:
    return release.held(
        *(job, job_id(run.id, name, item), now),
        generation=run.generation,
        run_id=run.id,
        step=name,
        item=item,
        tick=run.tick,
        traceparent=run.traceparent,
    )


def start(turn: UnitOfWork, run: Row, ready: dict[str, Step]) -> None:
    single = []
    for name, step in ready.items():
        try:
            args, kwargs, items = _resolve(turn, run, step)
            if step.for_each is None:
                single.append(_prepared(turn, run, name, step, args, kwargs, None))
                single[-1].properties = run_traces.links(turn, run, step)
            else:
                _fan_out(turn, run, name, step, args, kwargs, items)
        except InvalidJob as error:
            release.end(turn, [job_id(run.id, name)], State.FAILED, error.reason, str(error))
    release.advance(turn, single)


def items_ended(turn: UnitOfWork, run: Row, name: str, count: int) -> None:
    connection, this = turn.connection, (steps.c.run_id == run.id, steps.c.name == name)
    lowered = steps.update().where(*this).values(open_items=steps.c.open_items - count)
    if connection.scalar(lowered.returning(steps.c.open_items)):
        held_back = sa.select(jobs.c.id).where(*_items(run, name, State.WAITING), jobs.c.phase == 0)
        ids = connection.scalars(held_back.order_by(jobs.c.item).limit(count)).all()
        release.advance(turn, release.load(turn, ids))
    else:
        spec = connection.execute(sa.select(steps.c.spec).where(*this)).scalar_one()
        _gather(turn, run, name, read_step(spec))


def unfinished_items(turn: UnitOfWork, run: Row, name: str) -> Sequence[Row]:
    unfinished = [str(state) for state in State if not state.is_final]
    query = sa.select(jobs.c.id, jobs.c.phase).where(
        *_items(run, name), jobs.c.state.in_(unfinished)
    )
    return turn.connection.execute(query).all()


def cancel_held_back(turn: UnitOfWork, run: Row, name: str, ids: list[str]) -> None:
    """They never had a place under `max_parallel`, so their end must free none."""
    release.end(turn, ids, State.CANCELLED, Reason.CANCELLED, CAUSE, is_open=False)
    this = steps.c.run_id == run.id, steps.c.name == name
    turn.connection.execute(
        steps.update().where(*this).values(open_items=steps.c.open_items - len(ids))
    )


def _resolve(turn: UnitOfWork, run: Row, step: Step) -> tuple[list[Any], dict[str, Any], Any]:
    connection, wanted = turn.connection, workflow.references(step)
    ids = [job_id(run.id, name) for kind, name in wanted if kind == RESULT]
    # Counted first, with repeats, so that what is too large is never built.
    most = turn.max_job_size + (LARGEST_GATHER if step.for_each is not None else 0)
    if len(ids) > 4 and sum(size for (size,) in each(connection, _sizes, set(ids))) > most:
        raise _too_large(most)
    results = {found: result or b"null" for found, result in each(connection, _results, set(ids))}
    if sum(len(results.get(found, b"")) for found in ids) > most:
        raise _too_large(most)
    others = {job_id(run.id, name) for kind, name in wanted if kind == workflow.OUTCOME}
    outcomes = {row.id: _outcome(row) for row in each(connection, _outcomes, others)}
    params = {}
    if any(kind == PARAM for kind, _ in wanted):
        stored = connection.execute(sa.select(runs.c.params).where(runs.c.id == run.id))
        params = codec.decode(stored.scalar_one())

    def look_up(kind: str, name: str) -> Any:
        if kind == PARAM:
            return params[name]
        found = job_id(run.id, name)
        return codec.decode(results.get(found, b"null")) if kind == RESULT else outcomes.get(found)

    args, values, items = workflow.substitute(
        [step.args, [*step.kwargs.values()], step.for_each], look_up
    )
    return args, dict(zip(step.kwargs, values, strict=True)), items


def _outcome(row: Row) -> dict[str, Any]:
    error = row.error and codec.decode(row.error)
    return {
        "state": row.state,
        "error": error and {name: error[name] for name in ("type", "message")},
    }


def _too_large(most: int) -> InvalidJob:
    return InvalidJob(
        f"the step's arguments are over the limit of {most:,} bytes", Reason.TOO_LARGE
    )


def _prepared(
    turn: UnitOfWork,
    run: Row,
    name: str,
    step: Step,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    item: int | None,
) -> PendingJob:
    row = row_for(run, name, step, turn.now, item)
    fields = {field: getattr(step, field) for field in Job.__struct_fields__}
    fields.update(id=row.id, args=args, kwargs=kwargs)
    row.body = codec.encode(Job(**fields))
    codec.check_limits(row.body, "step's job with its arguments", turn.max_job_size)
    return row


def _fan_out(
    turn: UnitOfWork,
    run: Row,
    name: str,
    step: Step,
    args: list[Any],
    kwargs: dict[str, Any],
    items: Any,
) -> None:
    if not isinstance(items, list):
        cause = f"for_each needs a list, not {type(items).__name__}"
        raise InvalidJob(cause, Reason.INVALID_ARGUMENTS)
    if len(items) > MOST_ITEMS:
        cause = f"for_each has {len(items):,} items, over the limit of {MOST_ITEMS:,}"
        raise InvalidJob(cause, Reason.TOO_LARGE)
    succeeded = sa.select(jobs.c.item).where(*_items(run, name, State.SUCCEEDED))
    done = set(turn.connection.scalars(succeeded))  # Before a resume.
    rows, size, links = [], 0, run_traces.links(turn, run, step)
    for index, item in enumerate(items):
        if index not in done:
            rows.append(_prepared(turn, run, name, step, [item, *args], kwargs, index))
            rows[-1].properties = links
            if (size := size + len(rows[-1].body or b"")) > LARGEST_FAN_OUT:
                raise _too_large(LARGEST_FAN_OUT)
    this = steps.c.run_id == run.id, steps.c.name == name
    turn.connection.execute(steps.update().where(*this).values(open_items=len(rows)))
    running = jobs.update().values(state=str(State.RUNNING), started_at=turn.now, run_at=None)
    turn.connection.execute(running.where(jobs.c.id == job_id(run.id, name)))
    first = step.max_parallel or len(rows)
    release.advance(turn, rows[:first])
    release.write(turn, rows[first:])
    if not rows:
        _gather(turn, run, name, step)


def _gather(turn: UnitOfWork, run: Row, name: str, step: Step) -> None:
    connection, own = turn.connection, [job_id(run.id, name)]
    if each(connection, _reasons, own)[0].reason == Reason.CANCELLED:
        release.end(turn, own, State.CANCELLED, Reason.CANCELLED, CAUSE)
        return
    unhappy = sa.select(jobs.c.id).where(*_items(run, name), jobs.c.state != str(State.SUCCEEDED))
    failed = [] if step.allow_failures else connection.scalars(unhappy.order_by(jobs.c.item)).all()
    if failed:
        cause = f"{len(failed):,} of its jobs did not succeed; the first is {failed[0]}"
        release.end(turn, own, State.FAILED, Reason.ITEM_FAILED, cause)
    elif (
        connection.execute(sa.select(_size).where(*_items(run, name))).scalar_one() > LARGEST_GATHER
    ):
        cause = f"the gathered results are over the limit of {LARGEST_GATHER:,} bytes"
        release.end(turn, own, State.FAILED, Reason.TOO_LARGE, cause)
    else:
        results = connection.scalars(
            sa.select(jobs.c.result).where(*_items(run, name)).order_by(jobs.c.item)
        )
        gathered = b"[%b]" % b",".join(result or b"null" for result in results)
        release.end(turn, own, State.SUCCEEDED, None, result=gathered)


def _items(run: Row, name: str, state: State | None = None) -> list[sa.ColumnElement[bool]]:
    """Naming the states lets the run's index find one step's jobs."""
    states = [str(s) for s in State if state in (s, None)]
    return [
        jobs.c.run_id == run.id,
        jobs.c.state.in_(states),
        jobs.c.step == name,
        jobs.c.item >= 0,
    ]
