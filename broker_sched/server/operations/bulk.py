"""An operation on all the jobs that match a filter."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from broker_sched.engine import bulk
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model import codec
from broker_sched.model.states import State
from broker_sched.protocol.requests import Changed, ChangeDead, Filter
from broker_sched.server.operations.context import Context, log_change
from broker_sched.store.queries import search
from broker_sched.store.sql import Condition


class Change(NamedTuple):
    verb: str
    """For the log, in the past tense."""
    chunk: Callable[[UnitOfWork, Filter, State | None, int | None], bulk.Progress]
    guard: Condition
    """Which of the matching jobs `chunk` changes, so that a dry run counts the same."""


REPLAY = Change("retried", bulk.replay_chunk, search.NOT_IN_A_RUNNING_RUN)
PURGE = Change("purged", bulk.purge_chunk, search.NOT_IN_A_RUNNING_RUN)
CANCEL = Change("cancelled", bulk.cancel_chunk, search.IS_UNFINISHED)


async def change_all(
    context: Context,
    change: Change,
    params: ChangeDead,
    states: Sequence[State | None],
    *,
    logs: bool = True,
) -> Changed:
    # A dead letter and its event travel apart, and the later one would bring a purged row back.
    await context.catch_up_or_refuse()
    total = 0
    for state in states:
        if params.dry_run:
            total += await context.database.read(search.count, params, state, change.guard)
            continue
        before = None
        while True:
            count, before = await context.transactions.run(change.chunk, params, state, before)
            total += count
            if before is None:
                break
    if logs and not params.dry_run:
        which = codec.encode(params).decode()
        log_change("jobs %s: %d, matching %.500s", change.verb, total, which)
    return Changed(total)
