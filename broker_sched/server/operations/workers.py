"""The operations `workers.*`."""

import asyncio
import contextlib

from broker_sched.amqp.errors import ConnectionLost
from broker_sched.protocol.requests import Nothing, Workers
from broker_sched.server.operations.context import Context
from broker_sched.store.queries import workers


async def list_(context: Context, params: Nothing) -> Workers:
    if context.broker is not None:
        with contextlib.suppress(TimeoutError, ConnectionLost):
            await asyncio.wait_for(context.broker.worker_registry.flush(), 0.1)
    return Workers(await context.database.read(workers.statuses))
