"""The operations `queues.*`."""

import asyncio

from broker_sched.amqp.errors import ConnectionLost
from broker_sched.engine.notices import set_queue_paused
from broker_sched.model.errors import RequestFailed
from broker_sched.model.job import read_queue_name
from broker_sched.protocol.fleet import QueueStatus
from broker_sched.protocol.requests import Backlogs, Nothing, PickByName, Queues
from broker_sched.server.operations import workers
from broker_sched.server.operations.context import Context
from broker_sched.store.queries import notices

_MOST_QUEUES = 1000
_NOTICE_TIMEOUT = 3


async def list_(context: Context, params: Nothing) -> Queues:
    await context.try_to_catch_up()
    return Queues(await _statuses(context, None))


async def backlogs(context: Context, params: Nothing) -> Backlogs:
    await context.try_to_catch_up()
    return Backlogs(await context.counts.backlogs.get())


async def pause(context: Context, params: PickByName) -> QueueStatus:
    return await _set_paused(context, params, True)


async def resume(context: Context, params: PickByName) -> QueueStatus:
    return await _set_paused(context, params, False)


async def _set_paused(context: Context, params: PickByName, is_paused: bool) -> QueueStatus:
    try:
        name = read_queue_name(params.name)
    except ValueError as error:
        raise RequestFailed(str(error)) from None
    if context.broker is None:
        raise ConnectionLost("the server is not connected, so it cannot tell the workers")
    await context.transactions.run(set_queue_paused, name, is_paused)
    await context.audit("%s queue %r", "paused" if is_paused else "resumed", name)
    try:
        await asyncio.wait_for(context.until_relayed(), _NOTICE_TIMEOUT)
    except TimeoutError:
        cause = "the change is stored, but the broker has not taken it, so workers do not know yet"
        raise RequestFailed(cause, "unavailable") from None
    return (await _statuses(context, name))[0]


async def _statuses(context: Context, only: str | None) -> list[QueueStatus]:
    paused = await context.database.read(notices.paused_queues)
    counts = await context.counts.by_queue.get()
    fleet = [w for w in (await workers.list_(context, Nothing())).workers if w.state == "live"]
    served = [queue for worker in fleet for queue in worker.queues]
    # The queues that only jobs name come last, since a publisher can make up any number of them.
    known = [*context.queues, *served, *paused, *counts]
    names = [only] if only else sorted(list(dict.fromkeys(known))[:_MOST_QUEUES])
    depths = await context.depths(context.names.queue(n) for n in names if len(n.encode()) <= 100)
    found = {
        name: QueueStatus(
            name, name in paused, counts.get(name, {}), depths.get(context.names.queue(name))
        )
        for name in names
    }
    for worker in fleet:
        for queue in filter(None, map(found.get, worker.queues)):
            queue.workers += 1
            queue.slots += worker.slots
            queue.busy += worker.busy
    return list(found.values())
