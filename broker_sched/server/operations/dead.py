"""`dead.*`"""

from collections.abc import Callable

from broker_sched.model import codec
from broker_sched.model.control import (
    Changed,
    ChangeDead,
    DeadGroups,
    Filter,
    ListDead,
    Nothing,
    Page,
)
from broker_sched.model.states import State
from broker_sched.server.operations.context import Context, log_change
from broker_sched.store import changing, reading
from broker_sched.store.turn import Turn

Chunk = Callable[[Turn, Filter, int | None], changing.Progress]


async def list_(context: Context, params: ListDead) -> Page:
    await context.freshen()
    return await context.database.read(reading.page, params, State.FAILED)


async def groups(context: Context, params: Nothing) -> DeadGroups:
    await context.freshen()
    return DeadGroups(await context.census.dead_groups.get())


async def replay(context: Context, params: ChangeDead) -> Changed:
    return await _change(context, "replayed", params, changing.replay_if_dead)


async def purge(context: Context, params: ChangeDead) -> Changed:
    return await _change(context, "purged", params, changing.purge_if_dead)


async def _change(context: Context, verb: str, params: ChangeDead, chunk: Chunk) -> Changed:
    # A letter and its event travel apart, and the later one would bring a purged row back.
    await context.catch_up()
    if params.dry_run:
        return Changed(await context.database.read(changing.count_dead, params))
    total, before = await context.turns.take(chunk, params, None)
    while before is not None:
        count, before = await context.turns.take(chunk, params, before)
        total += count
    log_change("dead letters %s: %d, matching %.500s", verb, total, codec.encode(params).decode())
    return Changed(total)
