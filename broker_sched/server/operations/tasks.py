"""The operations `tasks.*`."""

import asyncio
import time

from broker_sched.model.errors import JobNotFound, nearest
from broker_sched.protocol.fleet import TaskRoute, TaskStats, TaskSummary
from broker_sched.protocol.requests import GetTaskStats, Nothing, PickByName, Tasks
from broker_sched.server.operations.context import Context
from broker_sched.store.queries import schedules, task_stats, workers

_MOST_SCHEDULES = 50


async def list_(context: Context, params: Nothing) -> Tasks:
    """The tasks that a worker or this server's app has, or that have run in the last hour."""
    await _try_to_store_counts(context)
    await context.try_to_hear_workers()
    found = await context.database.read(task_stats.summaries, time.time())
    for name in context.routes:
        found.setdefault(name, TaskSummary(name))
    for beat in await context.database.read(workers.live, time.time()):
        for name in beat.tasks:
            found.setdefault(name, TaskSummary(name)).workers += 1
    return Tasks([found[name] for name in sorted(found)])


async def stats(context: Context, params: GetTaskStats) -> TaskStats:
    await _try_to_store_counts(context)
    found = await context.database.read(task_stats.read, params.name, params.window, time.time())
    found.schedules = await context.database.read(
        schedules.names_with_task, params.name, _MOST_SCHEDULES
    )
    return found


async def _try_to_store_counts(context: Context) -> None:
    await context.try_to_catch_up()
    await asyncio.wait([context.task_counter.flush_soon()], timeout=0.1)


async def get(context: Context, params: PickByName) -> TaskRoute:
    """The worker that started last has the newest code. With no worker, the server's app counts."""
    await context.try_to_hear_workers()
    known = set(context.routes)
    for beat in await context.database.read(workers.newest_first):
        if beat.routes is not None and params.name in beat.tasks:
            if beat.state == "stopped" and params.name in context.routes:
                break
            return beat.routes.get(params.name, TaskRoute())
        known.update(beat.tasks)
    if params.name in context.routes:
        return context.routes[params.name]
    hint = "; upgrade its workers" if params.name in known else nearest(params.name, known)
    raise JobNotFound(
        f"no worker or server has told the queue and priority of task {params.name!r}{hint}"
    )
