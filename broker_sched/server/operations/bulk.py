"""An operation on all the jobs that match a filter."""

import asyncio
import collections
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from broker_sched.engine import bulk
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model import codec
from broker_sched.model.selection import read_selection
from broker_sched.model.states import State
from broker_sched.protocol.requests import Changed, ChangeDead, ChangeMany, Filter
from broker_sched.server.operations.context import Context
from broker_sched.store.queries import search
from broker_sched.store.sql import Condition, chunks

_MOST_NAMED = 50


class Change(NamedTuple):
    verb: str
    """For the log, in the past tense."""
    chunk: Callable[[UnitOfWork, Filter, State | None, int | None], bulk.ChunkResult]
    guard: Condition
    """Which of the matching jobs `chunk` changes, so that a dry run counts the same."""


REPLAY = Change("retried", bulk.replay_chunk, search.NOT_IN_A_RUNNING_RUN)
PURGE = Change("purged", bulk.purge_chunk, search.NOT_IN_A_RUNNING_RUN)
CANCEL = Change("cancelled", bulk.cancel_chunk, search.IS_UNFINISHED)


async def change_all(
    context: Context,
    change: Change,
    params: ChangeMany,
    states: Sequence[State | None],
    *,
    logs: bool = True,
) -> Changed:
    # A dead letter and its event travel apart, and the later one would bring a purged row back.
    await context.catch_up_or_refuse()
    if params.ids:
        params = await context.database.read(search.with_holders, params)
    if params.dry_run:
        return await _count(context, change, params, states)
    selection = params.selection if isinstance(params, ChangeDead) else None
    if selection is None:
        changes = (result.changed async for result in _in_chunks(context, change, params, states))
    else:
        changes = _change_selected(context, change, params, states, selection)
    outcomes: collections.Counter[str] = collections.Counter()
    named: list[str] = []
    is_complete = False
    try:
        async for changed in changes:
            outcomes.update(changed.values())
            named += itertools.islice(changed, _MOST_NAMED - len(named))
        is_complete = True
    finally:  # What a failure has left half done was done all the same.
        if logs and (is_complete or outcomes):
            await _audit(context, change, params, outcomes.total(), named)
    tells_outcomes = isinstance(params, ChangeDead) and (params.outcomes or selection is not None)
    return Changed(outcomes.total(), outcomes=dict(outcomes) if tells_outcomes else None)


async def _in_chunks(
    context: Context, change: Change, wanted: Filter, states: Sequence[State | None]
) -> AsyncIterator[bulk.ChunkResult]:
    """Changes the jobs that match, in one transaction for each chunk."""
    for state in states:
        before = None
        while True:
            result = await context.transactions.run(change.chunk, wanted, state, before)
            yield result
            if (before := result.before) is None:
                break


async def _change_selected(
    context: Context, change: Change, wanted: Filter, states: Sequence[State | None], text: str
) -> AsyncGenerator[Mapping[str, str], None]:
    """Changes the selected jobs that still match, and yields by id what has become of them.

    A step counts as changed if another step's chunk has resumed its run.
    """
    read = context.database.read
    selection = await asyncio.to_thread(read_selection, text)
    resumed_runs: set[str] = set()

    async def resumed_steps(ids: Collection[str]) -> set[str]:
        run_of = await read(search.runs_of, list(ids)) if ids and resumed_runs else {}
        return {job_id for job_id, run_id in run_of.items() if run_id in resumed_runs}

    for seqs in chunks(selection.seqs[::-1], bulk.CHUNK_SIZE):
        left = set(await read(search.ids_of, seqs, selection.submitted_by))
        if wanted.ids is not None:
            left.intersection_update(wanted.ids)
        # Such a step may have failed again by now, and must not resume its run a second time.
        if ids := left - await resumed_steps(left):
            async for result in _in_chunks(context, change, replace(wanted, ids=list(ids)), states):
                resumed_runs.update(result.resumed_runs)
                left.difference_update(result.changed)
                yield result.changed
        yield dict.fromkeys(sorted(await resumed_steps(left)), change.verb)


async def _count(
    context: Context, change: Change, params: ChangeMany, states: Sequence[State | None]
) -> Changed:
    read = context.database.read
    if isinstance(params, ChangeDead) and params.select:
        selection = await read(search.select, params, states, change.guard)
        if selection is not None:
            newest = selection.seqs[-_MOST_NAMED:]
            return Changed(
                len(selection.seqs),
                selection=await asyncio.to_thread(selection.as_text),
                ids=await read(search.ids_of, newest, selection.submitted_by),
            )
    return Changed(sum([await read(search.count, params, state, change.guard) for state in states]))


async def _audit(
    context: Context, change: Change, params: ChangeMany, count: int, named: list[str]
) -> None:
    shown = replace(params, selection=None) if isinstance(params, ChangeDead) else params
    which = codec.encode(shown).decode()
    ids = (", ".join(map(repr, named)) or "none") + (" and more" if count > len(named) else "")
    await context.audit("jobs %s: %d, matching %.500s: %s", change.verb, count, which, ids)
