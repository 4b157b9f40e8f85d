"""Builds the job of a step: its arguments from its parents' results, and its links to them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from broker_sched.amqp.forwarding import pack_properties
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model import codec, workflow
from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import Job
from broker_sched.model.states import Reason
from broker_sched.model.workflow import (
    FIELD,
    LITERAL,
    OUTCOME,
    PARAM,
    RESULT,
    Step,
    StoredStep,
    job_id,
)
from broker_sched.protocol.headers import MOST_LINKS, JobHeaders, span_id
from broker_sched.protocol.message import JSON
from broker_sched.settings import MIB
from broker_sched.store.queries import runs, steps
from broker_sched.store.rows import PendingJob
from broker_sched.store.sql import Row

LARGEST_GATHER = 6 * MIB

_FEW_RESULTS = 4
"""Up to this many results fit in memory, whatever their size."""


class Arguments(NamedTuple):
    """A step's arguments, with each reference replaced by its value."""

    args: list[Any]
    kwargs: dict[str, Any]
    for_each: Any = None


def placeholder(
    work: UnitOfWork, run: Row, name: str, step: Step, item: int | None = None
) -> PendingJob:
    """The job of a step or item without its body, which needs the parents' results."""
    job = PendingJob.of(
        step,
        job_id(run.id, name, item),
        work.now,
        generation=run.generation,
        run_id=run.id,
        step=name,
        item=item,
        tick=run.tick,
        traceparent=run.traceparent,
    )
    if isinstance(step, StoredStep) and step.inbox is not None:
        job.queue, job.shard = step.inbox, step.shard
    return job


def build(
    work: UnitOfWork, run: Row, name: str, step: Step, arguments: Arguments, item: int | None = None
) -> PendingJob:
    """The whole job of a step or item. Raises `InvalidJob` if it is too large."""
    job = placeholder(work, run, name, step, item)
    fields = {field: getattr(step, field) for field in Job.__struct_fields__}
    fields.update(id=job.id, args=arguments.args, kwargs=arguments.kwargs)
    job.body = codec.encode(Job(**fields))
    codec.check_limits(job.body, "step's job with its arguments", work.max_job_size)
    return job


def resolve_arguments(work: UnitOfWork, run: Row, step: Step) -> Arguments:
    """Raises `InvalidJob` if the results that the step takes are too large together."""
    references = workflow.references(step)
    most_bytes = work.max_job_size + (LARGEST_GATHER if step.for_each is not None else 0)
    result_ids = [job_id(run.id, name) for kind, name in references if kind == RESULT]
    results = _results_within(work, result_ids, most_bytes)
    field_ids = {job_id(run.id, name) for kind, name in references if kind == FIELD}
    if field_ids:
        results |= _results_within(work, list(field_ids), LARGEST_GATHER)
    decoded = functools.cache(lambda name: codec.decode(results.get(job_id(run.id, name), b"null")))
    outcome_ids = {job_id(run.id, name) for kind, name in references if kind == OUTCOME}
    outcomes = {row.id: _outcome(row) for row in steps.outcomes(work.connection, outcome_ids)}
    takes_params = any(kind == PARAM for kind, _ in references)
    params = runs.params(work.connection, run.id) if takes_params else {}

    def look_up(kind: str, name: str) -> Any:
        if kind == PARAM:
            return params[name]
        if kind in (RESULT, FIELD):
            return decoded(name)
        return outcomes.get(job_id(run.id, name))

    if field_ids:
        _measure_fields(step, look_up, most_bytes)
    return Arguments(
        args=workflow.substitute(step.args, look_up),
        kwargs={name: workflow.substitute(value, look_up) for name, value in step.kwargs.items()},
        for_each=workflow.substitute(step.for_each, look_up),
    )


def _measure_fields(step: Step, look_up: Callable[[str, str], Any], most_bytes: int) -> None:
    """Stops at the limit, since a small step can name a large field any number of times."""
    left: list[Any] = [step.args, list(step.kwargs.values()), step.for_each]
    size = 0
    while left:
        value = left.pop()
        if type(value) is dict and list(value) == [FIELD]:
            size += len(codec.encode(workflow.substitute(value, look_up)))
            if size > most_bytes:
                raise too_large(most_bytes)
        elif type(value) is list or (type(value) is dict and list(value) != [LITERAL]):
            left += value.values() if type(value) is dict else value


def too_large(most_bytes: int) -> InvalidJob:
    return InvalidJob(
        f"the step's arguments are over the limit of {most_bytes:,} bytes", Reason.TOO_LARGE
    )


def parent_links(work: UnitOfWork, run: Row, step: Step) -> bytes | None:
    """AMQP properties that name the spans of the step's parents, if the run is traced."""
    if run.traceparent is None:
        return None
    ids = [job_id(run.id, name) for name in workflow.parents_of(step)[:MOST_LINKS]]
    if not ids:
        return None
    parents = steps.traces(work.connection, ids)
    # No worker ran a fan-out, so its items stand for it.
    fan_outs = [parent.step for parent in parents if parent.worker is None]
    rows = parents + steps.item_traces(work.connection, run.id, fan_outs)
    spans = [row.traceparent for row in rows if row.traceparent not in (None, run.traceparent)]
    headers = JobHeaders(links=",".join(map(span_id, spans[:MOST_LINKS])))
    return pack_properties({"content_type": JSON, "headers": headers.to_amqp()})


def _results_within(work: UnitOfWork, ids: list[str], most_bytes: int) -> dict[str, bytes]:
    """Measures before it loads, so that what is too large is never built. `ids` may repeat."""
    if len(ids) > _FEW_RESULTS and steps.result_bytes(work.connection, set(ids)) > most_bytes:
        raise too_large(most_bytes)
    results = steps.results(work.connection, set(ids))
    if sum(len(results.get(each, b"")) for each in ids) > most_bytes:
        raise too_large(most_bytes)
    return results


def _outcome(job: Row) -> dict[str, Any]:
    """The value of an `$outcome` reference."""
    error = job.error and codec.decode(job.error)
    return {
        "state": job.state,
        "error": error and {"type": error["type"], "message": error["message"]},
    }
