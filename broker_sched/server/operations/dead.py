"""The operations `dead.*`."""

from broker_sched.model.states import State
from broker_sched.protocol.requests import Changed, ChangeDead, DeadGroups, ListDead, Nothing, Page
from broker_sched.server.operations import bulk
from broker_sched.server.operations.context import Context
from broker_sched.store.queries import search


async def list_(context: Context, params: ListDead) -> Page:
    await context.try_to_catch_up()
    return await context.database.read(search.page, params, State.FAILED)


async def groups(context: Context, params: Nothing) -> DeadGroups:
    await context.try_to_catch_up()
    return DeadGroups(await context.counts.dead_groups.get())


async def replay(context: Context, params: ChangeDead) -> Changed:
    return await bulk.change_all(context, bulk.REPLAY, params, [State.FAILED])


async def purge(context: Context, params: ChangeDead) -> Changed:
    return await bulk.change_all(context, bulk.PURGE, params, [State.FAILED])
