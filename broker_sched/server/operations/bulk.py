"""An operation on all the jobs that match a filter."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from broker_sched.engine import bulk as changing
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model import codec
from broker_sched.model.states import State
from broker_sched.protocol.requests import Changed, ChangeDead, Filter
from broker_sched.server.operations.context import Context, log_change
from broker_sched.store.queries.search import Condition


class Change(NamedTuple):
    done: str
    chunk: Callable[[UnitOfWork, Filter, State | None, int | None], changing.Progress]
    guard: Condition


RETRY = Change("retried", changing.retry_chunk, changing.IS_LEFT_ALONE)
PURGE = Change("purged", changing.purge_chunk, changing.IS_LEFT_ALONE)
CANCEL = Change("cancelled", changing.cancel_chunk, changing.IS_UNFINISHED)


async def apply(
    context: Context, change: Change, params: ChangeDead, states: Sequence[State | None]
) -> Changed:
    # A letter and its event travel apart, and the later one would bring a purged row back.
    await context.catch_up()
    total = 0
    for state in states:
        if params.dry_run:
            total += await context.database.read(changing.count, params, state, change.guard)
            continue
        before = None
        while True:
            count, before = await context.transactions.run(change.chunk, params, state, before)
            total += count
            if before is None:
                break
    if not params.dry_run:
        which = codec.encode(params).decode()
        log_change("jobs %s: %d, matching %.500s", change.done, total, which)
    return Changed(total)
