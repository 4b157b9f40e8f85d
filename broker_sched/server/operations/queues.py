"""`queues.*`"""

from broker_sched.engine import cancel as cancelling
from broker_sched.model.errors import RequestFailed
from broker_sched.model.job import read_queue_name
from broker_sched.protocol.fleet import QueueStatus
from broker_sched.protocol.requests import Nothing, PickByName, Queues
from broker_sched.server.operations import workers
from broker_sched.server.operations.context import Context, log_change
from broker_sched.store.queries import run_status as overview

_MOST_QUEUES = 1000


async def list_(context: Context, params: Nothing) -> Queues:
    await context.freshen()
    return Queues(await _statuses(context, None))


async def pause(context: Context, params: PickByName) -> QueueStatus:
    return await _set_paused(context, params, True)


async def resume(context: Context, params: PickByName) -> QueueStatus:
    return await _set_paused(context, params, False)


async def _set_paused(context: Context, params: PickByName, is_paused: bool) -> QueueStatus:
    try:
        name = read_queue_name(params.name)
    except ValueError as error:
        raise RequestFailed(str(error)) from None
    await context.transactions.run(cancelling.set_paused, name, is_paused)
    log_change("%s queue %r", "paused" if is_paused else "resumed", name)
    return (await _statuses(context, name))[0]


async def _statuses(context: Context, only: str | None) -> list[QueueStatus]:
    paused = await context.database.read(overview.paused_queues)
    counts = await context.counts.by_queue.get()
    fleet = [w for w in (await workers.list_(context, Nothing())).workers if w.state == "live"]
    # Those that a publisher may have made up come last.
    known = [*context.queues, *(q for worker in fleet for q in worker.queues), *paused, *counts]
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
