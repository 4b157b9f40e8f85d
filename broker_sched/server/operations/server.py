"""The operations `server.*`."""

import asyncio
import time

from broker_sched.hooks.loading import version
from broker_sched.model.times import moment
from broker_sched.protocol.fleet import ServerStatus, Stats
from broker_sched.protocol.requests import GetStats, Nothing
from broker_sched.server.operations.context import Context
from broker_sched.store.database import StoreUnavailable
from broker_sched.store.queries.outbox import refusing_destinations
from broker_sched.store.queries.set_aside import counts as count_set_aside
from broker_sched.store.queries.stats import read as read_stats


async def get(context: Context, params: Nothing) -> ServerStatus:
    names = context.names
    depths = await context.depths([names.tracker, names.aside])
    set_aside, refusing = depths.get(names.aside), []
    database_problem = context.database.failure
    try:  # It must answer during an outage.
        async with asyncio.timeout(1):
            received, others = await context.database.read(count_set_aside)
            refusing = await context.database.read(refusing_destinations)
            set_aside = max(set_aside or 0, received) + others
    except (StoreUnavailable, TimeoutError) as error:
        database_problem = str(error) or "it has not answered within a second"
    return ServerStatus(
        name=context.name,
        version=version(),
        namespace=names.namespace,
        database=context.database.place,
        time=moment(time.time()),
        is_connected=context.broker is not None,
        tracker_backlog=depths.get(names.tracker),
        tracker_lag=round(context.broker.tracker.lag, 3) if context.broker else 0,
        set_aside=set_aside,
        stalls=context.health.stalls(),
        refusing=refusing,
        repairs={str(kind): count for kind, count in context.repairs.items()},
        broker_problem=context.broker_watch.problem,
        database_problem=database_problem,
    )


async def stats(context: Context, params: GetStats) -> Stats:
    await context.try_to_catch_up()
    counts = await context.counts.by_state.get()
    return await context.database.read(read_stats, params, time.time(), counts)
