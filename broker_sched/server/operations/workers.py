"""The operations `workers.*`."""

from broker_sched.protocol.fleet import LOST_AFTER
from broker_sched.protocol.requests import Nothing, Workers
from broker_sched.server.operations.context import Context
from broker_sched.store.queries import workers


async def list_(context: Context, params: Nothing) -> Workers:
    await context.try_to_hear_workers()
    found = await context.database.read(workers.statuses)
    could_be_heard = not context.broker_watch.had_problem_within(LOST_AFTER)
    for worker in found:
        worker.is_cut_off = worker.state == "lost" and not could_be_heard
    return Workers(found)
