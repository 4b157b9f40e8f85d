"""Steps with `for_each`: makes a job for each item, and gathers their results."""

from collections.abc import Sequence

import msgspec

from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import step_jobs
from broker_sched.engine.workflows.step_jobs import LARGEST_GATHER, Arguments
from broker_sched.model.errors import InvalidJob
from broker_sched.model.outcome import CANCELLED, Outcome, failure
from broker_sched.model.states import Reason
from broker_sched.model.transitions import (
    ADMIT,
    CANCEL,
    CANCEL_FAN_OUT,
    FAIL_FAN_OUT,
    FAIL_STEP,
    FAN_OUT,
    GATHER,
    HOLD,
    WAKE,
)
from broker_sched.model.workflow import MOST_ITEMS, Step, job_id
from broker_sched.settings import MIB
from broker_sched.store.queries import jobs, steps
from broker_sched.store.queries.steps import FanOut
from broker_sched.store.rows import PendingJob
from broker_sched.store.sql import Row

LARGEST_FAN_OUT = 256 * MIB


def start(work: UnitOfWork, run: Row, name: str, step: Step, arguments: Arguments) -> None:
    """Raises `InvalidJob`, before it changes anything, if the items cannot be made."""
    items = _build_items(work, run, name, step, arguments)
    fan_out, own_id = FanOut(run.id, name), job_id(run.id, name)
    apply(work, FAN_OUT, [own_id])
    steps.begin_fan_out(work.connection, fan_out, own_id, len(items), work.now)
    at_once = step.max_parallel or len(items)
    apply(work, ADMIT, items[:at_once])
    apply(work, HOLD, items[at_once:])
    if not items:
        _gather(work, fan_out, step)


def items_ended(work: UnitOfWork, fan_out: FanOut, count: int) -> None:
    """Starts as many held items as have ended, or gathers the results after the last."""
    if steps.lower_open_items(work.connection, fan_out, count):
        held = steps.held_items(work.connection, fan_out, count)
        apply(work, WAKE, jobs.load(work.connection, held))
    else:
        step = steps.specs(work.connection, fan_out.run_id, [fan_out.step])[fan_out.step]
        _gather(work, fan_out, step)


def cancel_held_items(work: UnitOfWork, fan_out: FanOut, ids: Sequence[str]) -> None:
    """Cancels items that `max_parallel` holds back. Their end lets no other item start."""
    jobs.close_unconditionally(work.connection, ids)
    apply(work, CANCEL, ids, CANCELLED)
    steps.lower_open_items(work.connection, fan_out, len(ids))


def _build_items(
    work: UnitOfWork, run: Row, name: str, step: Step, arguments: Arguments
) -> list[PendingJob]:
    """The jobs of all items, except those that succeeded before the run was resumed."""
    values = arguments.for_each
    if not isinstance(values, list):
        cause = f"for_each needs a list, not {type(values).__name__}"
        raise InvalidJob(cause, Reason.INVALID_ARGUMENTS)
    if len(values) > MOST_ITEMS:
        cause = f"for_each has {len(values):,} items, over the limit of {MOST_ITEMS:,}"
        raise InvalidJob(cause, Reason.TOO_LARGE)
    done = steps.succeeded_items(work.connection, FanOut(run.id, name))
    links = step_jobs.parent_links(work, run, step)
    items, size = [], 0
    for index, value in enumerate(values):
        if index in done:
            continue
        own_arguments = Arguments([value, *arguments.args], arguments.kwargs)
        item = step_jobs.build(work, run, name, step, own_arguments, index)
        item.properties = links
        items.append(item)
        size += len(item.body or b"")
        if size > LARGEST_FAN_OUT:
            raise step_jobs.too_large(LARGEST_FAN_OUT)
    return items


def _gather(work: UnitOfWork, fan_out: FanOut, step: Step) -> None:
    """Ends a fan-out whose items have all ended."""
    connection, own_id = work.connection, job_id(fan_out.run_id, fan_out.step)
    if steps.is_cancel_requested(connection, own_id):
        apply(work, CANCEL_FAN_OUT, [own_id], CANCELLED)
    elif not step.allow_failures and (failed := steps.unsuccessful_items(connection, fan_out)):
        cause = f"{len(failed):,} of its jobs did not succeed; the first is {failed[0]}"
        apply(work, FAIL_FAN_OUT, [own_id], failure(Reason.ITEM_FAILED, cause))
    elif steps.item_result_bytes(connection, fan_out) > LARGEST_GATHER:
        cause = f"the gathered results are over the limit of {LARGEST_GATHER:,} bytes"
        apply(work, FAIL_STEP, [own_id], failure(Reason.TOO_LARGE, cause))
    else:
        result = b"[%b]" % b",".join(steps.item_results(connection, fan_out))
        apply(work, GATHER, [own_id], Outcome(result=msgspec.Raw(result)))
