"""Steps with `for_each`: makes a job for each item, and gathers their results."""

from collections.abc import Sequence
from typing import Any

import msgspec

from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import step_jobs
from broker_sched.engine.workflows.step_jobs import LARGEST_GATHER, Arguments
from broker_sched.model import codec
from broker_sched.model.continuation import Continuation, Kind, of_run
from broker_sched.model.errors import InvalidJob
from broker_sched.model.outcome import CANCELLED, Outcome, failure
from broker_sched.model.states import Reason, State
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
from broker_sched.store.sql import Row, chunks, ids_within

LARGEST_FAN_OUT = 256 * MIB


class _Items(msgspec.Struct):
    """Some of a fan-out's values, from the position in the continuation's `cursor` on."""

    values: list[Any]
    links: bytes | None


_read_items = msgspec.json.Decoder(_Items).decode


def start(work: UnitOfWork, run: Row, name: str, step: Step, arguments: Arguments) -> None:
    """Raises `InvalidJob`, before it changes anything, if the items cannot be made."""
    _check_items(work, run, name, step, arguments)
    values, fan_out = arguments.for_each, FanOut(run.id, name)
    apply(work, FAN_OUT, [job_id(*fan_out)])
    places = step.max_parallel or len(values)
    steps.begin_fan_out(work.connection, fan_out, items=len(values), places=places, now=work.now)
    links = step_jobs.parent_links(work, run, step)
    size = work.budget.slice_rows
    for number, part in enumerate(chunks(values, size)):
        data = codec.encode(_Items(part, links))
        work.todo.append(of_run(Kind.MAKE_ITEMS, run, step=name, cursor=number * size, data=data))
        work.budget.spend(1, len(data))
    if not values:
        _gather(work, fan_out)


def make_items(work: UnitOfWork, run: Row, continuation: Continuation) -> None:
    """Makes the jobs of some items, except those that succeeded before the run was resumed."""
    fan_out, first = FanOut(run.id, str(continuation.step)), continuation.cursor
    given = _read_items(continuation.data)
    end = first + len(given.values)
    if steps.is_cancel_requested(work.connection, fan_out):
        _count_off(work, fan_out, len(given.values))
        return
    step = msgspec.structs.replace(_spec(work, fan_out), for_each=None)
    shared = step_jobs.resolve_arguments(work, run, step)
    done = steps.items_in_range(work.connection, fan_out, [State.SUCCEEDED], first, end)

    items, size = [], 0
    for index, value in enumerate(given.values, first):
        if size > work.budget.slice_bytes:
            rest = _Items(given.values[index - first :], given.links)
            work.todo.append(continuation.then(cursor=index, data=codec.encode(rest)))
            end = index
            break
        if index not in done:
            arguments = Arguments([value, *shared.args], shared.kwargs)
            item = step_jobs.build(work, run, fan_out.step, step, arguments, index)
            item.properties = given.links
            items.append(item)
            size += len(item.body or b"")
    at_once = steps.take_places(work.connection, fan_out, len(items))
    apply(work, ADMIT, items[:at_once])
    apply(work, HOLD, items[at_once:])
    if skipped := end - first - len(items):
        _count_off(work, fan_out, skipped)


def items_ended(work: UnitOfWork, run: Row, fan_out: FanOut, count: int) -> None:
    """Starts as many held items as have ended, or gathers the results after the last."""
    if _count_off(work, fan_out, count):
        _fill_places(work, run, fan_out, count)


def start_held_items(work: UnitOfWork, run: Row, continuation: Continuation) -> None:
    _fill_places(work, run, FanOut(run.id, str(continuation.step)), continuation.cursor)


def cancel_held_items(work: UnitOfWork, fan_out: FanOut, ids: Sequence[str]) -> None:
    """Cancels items that `max_parallel` holds back. Their end lets no other item start."""
    if ids:
        jobs.close_unconditionally(work.connection, ids)
        apply(work, CANCEL, ids, CANCELLED)
        _count_off(work, fan_out, len(ids))


def _count_off(work: UnitOfWork, fan_out: FanOut, count: int) -> bool:
    """Counts items as over. Returns whether any is left, and else ends the fan-out."""
    if steps.lower_open_items(work.connection, fan_out, count) > 0:
        return True
    _gather(work, fan_out)
    return False


def _fill_places(work: UnitOfWork, run: Row, fan_out: FanOut, count: int) -> None:
    held = steps.held_items(work.connection, fan_out, count)
    if held and steps.is_cancel_requested(work.connection, fan_out):
        return
    ids = ids_within(held, work.budget.slice_bytes)
    apply(work, WAKE, jobs.load(work.connection, ids))
    if len(ids) < len(held):
        rest = of_run(Kind.START_HELD_ITEMS, run, step=fan_out.step, cursor=count - len(ids))
        work.todo.append(rest)
    elif len(ids) < count:  # The next items may not be made yet.
        steps.free_places(work.connection, fan_out, count - len(ids))


def _spec(work: UnitOfWork, fan_out: FanOut) -> Step:
    return steps.specs(work.connection, fan_out.run_id, [fan_out.step])[fan_out.step]


def _check_items(work: UnitOfWork, run: Row, name: str, step: Step, arguments: Arguments) -> None:
    """Measures the items' jobs without making them."""
    values = arguments.for_each
    if not isinstance(values, list):
        cause = f"for_each needs a list, not {type(values).__name__}"
        raise InvalidJob(cause, Reason.INVALID_ARGUMENTS)
    if len(values) > MOST_ITEMS:
        cause = f"for_each has {len(values):,} items, over the limit of {MOST_ITEMS:,}"
        raise InvalidJob(cause, Reason.TOO_LARGE)
    if not values:
        return
    sizes = [len(codec.encode(value)) for value in values]
    largest = max(sizes)
    with_largest = Arguments([values[sizes.index(largest)], *arguments.args], arguments.kwargs)
    body = step_jobs.build(work, run, name, step, with_largest, len(values) - 1).body or b""
    if (len(body) - largest) * len(values) + sum(sizes) > LARGEST_FAN_OUT:
        raise step_jobs.too_large(LARGEST_FAN_OUT)
    # Each value lies as deep here as it will in its own job.
    codec.check_limits(
        codec.encode({"args": values}), "step's job with its arguments", LARGEST_FAN_OUT
    )


def _gather(work: UnitOfWork, fan_out: FanOut) -> None:
    """Ends a fan-out whose items have all ended."""
    connection, own_id = work.connection, job_id(*fan_out)
    if steps.is_cancel_requested(connection, fan_out):
        apply(work, CANCEL_FAN_OUT, [own_id], CANCELLED)
        return
    failed, first = steps.unsuccessful_items(connection, fan_out)
    if failed and not _spec(work, fan_out).allow_failures:
        cause = f"{failed:,} of its jobs did not succeed; the first is {job_id(*fan_out, first)}"
        apply(work, FAIL_FAN_OUT, [own_id], failure(Reason.ITEM_FAILED, cause))
    elif steps.item_result_bytes(connection, fan_out) > LARGEST_GATHER:
        cause = f"the gathered results are over the limit of {LARGEST_GATHER:,} bytes"
        apply(work, FAIL_STEP, [own_id], failure(Reason.TOO_LARGE, cause))
    else:
        result = b"[%b]" % b",".join(steps.item_results(connection, fan_out))
        apply(work, GATHER, [own_id], Outcome(result=msgspec.Raw(result)))
