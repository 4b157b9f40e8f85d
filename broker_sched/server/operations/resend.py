"""`jobs.resend`. A queue cannot be searched, but an empty one proves what it lacks."""

import asyncio
import time
from collections.abc import Collection

from broker_sched.engine import resend as resending
from broker_sched.engine.bulk import CHUNK
from broker_sched.model import codec
from broker_sched.protocol.requests import Changed, ResendJobs
from broker_sched.server.operations.context import Context, log_change
from broker_sched.store.sql import chunks

# A worker starts or hands back what it has fetched within about a second.
_WATCH_SECONDS = 2


async def resend(context: Context, params: ResendJobs) -> Changed:
    await context.catch_up()
    began, total = time.time(), 0
    due = await context.database.read_slowly(lambda store: resending.due(store, params, began))
    queues = due.keys() if params.force else await _empty(context, due)
    await context.catch_up()
    for found in map(due.__getitem__, queues):
        for ranks in map(dict, chunks(found, CHUNK)):
            if params.dry_run:
                total += len(await context.database.read(resending.unmoved, ranks))
                continue
            while count := await context.transactions.run(resending.resend_some, ranks):
                total += count
    if not params.dry_run:
        log_change("jobs resent: %d, matching %.500s", total, codec.encode(params).decode())
    return Changed(total)


async def _empty(context: Context, queues: Collection[str]) -> list[str]:
    """Those that the broker shows as empty now, and again a little later."""
    for pause in (_WATCH_SECONDS, 0):
        depths = await context.depths(map(context.names.queue, queues))
        queues = [queue for queue in queues if depths.get(context.names.queue(queue)) == 0]
        await asyncio.sleep(pause if queues else 0)
    return list(queues)
