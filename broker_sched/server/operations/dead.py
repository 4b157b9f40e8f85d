"""`dead.*`"""

from broker_sched.model.states import State
from broker_sched.protocol.requests import Changed, ChangeDead, DeadGroups, ListDead, Nothing, Page
from broker_sched.server.operations import bulk
from broker_sched.server.operations.context import Context
from broker_sched.store.queries import search as searching


async def list_(context: Context, params: ListDead) -> Page:
    await context.freshen()
    return await context.database.read(searching.page, params, State.FAILED)


async def groups(context: Context, params: Nothing) -> DeadGroups:
    await context.freshen()
    return DeadGroups(await context.counts.dead_groups.get())


async def replay(context: Context, params: ChangeDead) -> Changed:
    return await bulk.apply(context, bulk.RETRY, params, [State.FAILED])


async def purge(context: Context, params: ChangeDead) -> Changed:
    return await bulk.apply(context, bulk.PURGE, params, [State.FAILED])
