"""`queues.*`"""

from broker_sched.model.control import Nothing, PickByName, Queues, QueueStatus
from broker_sched.model.errors import RequestFailed
from broker_sched.model.job import read_queue_name
from broker_sched.server.operations.context import Context, log
from broker_sched.store import cancelling, overview


async def list_(context: Context, params: Nothing) -> Queues:
    await context.freshen()
    return Queues(await context.database.read(overview.queues, context.queues))


async def pause(context: Context, params: PickByName) -> QueueStatus:
    return await _set_paused(context, params, True)


async def resume(context: Context, params: PickByName) -> QueueStatus:
    return await _set_paused(context, params, False)


async def _set_paused(context: Context, params: PickByName, is_paused: bool) -> QueueStatus:
    try:
        name = read_queue_name(params.name)
    except ValueError as error:
        raise RequestFailed(str(error)) from None
    await context.turns.take(cancelling.set_paused, name, is_paused)
    log.info("%s queue %r", "paused" if is_paused else "resumed", name)
    return next(q for q in await context.database.read(overview.queues, [name]) if q.name == name)
