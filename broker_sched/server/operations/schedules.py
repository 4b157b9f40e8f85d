"""The operations `schedules.*`."""

import asyncio
import time

from broker_sched.engine.schedules import definitions
from broker_sched.model import codec
from broker_sched.model.errors import RequestFailed
from broker_sched.model.masking import mask
from broker_sched.model.schedule import Schedule, ScheduleStatus, check, warning_of
from broker_sched.model.times import iso_time
from broker_sched.protocol.requests import (
    Backfill,
    Changed,
    EditSchedule,
    ListSchedules,
    PickByName,
    SchedulePage,
    Synced,
    SyncSchedules,
    Ticked,
)
from broker_sched.server.operations.context import Context, log
from broker_sched.store.queries import schedules
from broker_sched.store.sql import chunks

_SCHEDULES_AT_ONCE = 100


async def put(context: Context, params: Schedule) -> ScheduleStatus:
    await context.transactions.run(definitions.put, [await asyncio.to_thread(check, params)])
    return await _log_and_get(context, "saved", params.name)


async def edit(context: Context, params: EditSchedule) -> ScheduleStatus:
    await context.transactions.run(definitions.edit, params)
    changes = codec.encode(mask(codec.decode(codec.encode(params.changes)))).decode()
    await context.audit("edited schedule %r: %.1000s", params.name, changes)
    return await get(context, PickByName(params.name))


async def get(context: Context, params: PickByName) -> ScheduleStatus:
    return await context.database.read(schedules.status, params.name)


async def list_(context: Context, params: ListSchedules) -> SchedulePage:
    return await context.database.read(schedules.page, params)


async def pause(context: Context, params: PickByName) -> ScheduleStatus:
    await context.transactions.run(definitions.set_paused, params.name, True)
    return await _log_and_get(context, "paused", params.name)


async def resume(context: Context, params: PickByName) -> ScheduleStatus:
    await context.transactions.run(definitions.set_paused, params.name, False)
    return await _log_and_get(context, "resumed", params.name)


async def trigger(context: Context, params: PickByName) -> Ticked:
    ids = await context.transactions.run(definitions.trigger, params.name)
    await context.audit("triggered schedule %r", params.name)
    return Ticked(ids)


async def backfill(context: Context, params: Backfill) -> Ticked:
    row = await context.database.read(schedules.get, params.name)
    schedule = schedules.read_schedule(row.spec)
    times = await asyncio.to_thread(definitions.past_ticks, schedule, params, time.time())
    ids = []
    while times:
        new, count = await context.transactions.run(definitions.backfill, params.name, times)
        ids += new
        del times[:count]
    await context.audit("backfilled schedule %r; new ticks: %d", params.name, len(ids))
    return Ticked(ids)


async def remove(context: Context, params: PickByName) -> Changed:
    await context.transactions.run(definitions.remove, params.name)
    await context.audit("removed schedule %r", params.name)
    return Changed(1)


async def sync(context: Context, params: SyncSchedules) -> Synced:
    if len({schedule.name for schedule in params.schedules}) < len(params.schedules):
        raise RequestFailed("two schedules have the same name")
    checked = await asyncio.to_thread(lambda: [check(schedule) for schedule in params.schedules])
    done = await sync_checked(context, SyncSchedules(params.app, checked))
    if done.changed or done.removed:
        what = "synced the schedules of app %r: %d changed, %d removed"
        await context.audit(what, params.app, done.changed, done.removed)
    return done


async def sync_checked(context: Context, params: SyncSchedules) -> Synced:
    """Makes the stored schedules of an app those that it declares, a few at a time."""
    gone = await context.database.read(definitions.outdated, params.app, params.schedules)
    for names in chunks(gone, _SCHEDULES_AT_ONCE):
        await context.transactions.run(definitions.remove_all, names)
    changed = 0
    for some in chunks(params.schedules, _SCHEDULES_AT_ONCE):
        changed += await context.transactions.run(definitions.put, some, params.app)
    for schedule in params.schedules:
        if warning := warning_of(schedule):
            log.warning("schedule %r: %s", schedule.name, warning)
    return Synced(changed=changed, removed=len(gone))


async def realign_corrected(context: Context) -> None:
    """Has each stored next time follow today's reading of its cron expression."""
    after: str | None = ""
    while after is not None:
        moves, after = await context.transactions.run(definitions.realign, after)
        for move in moves:
            log.warning(
                "schedule %r: release 0.1 misread its cron expression, so its next tick is now %s",
                move.name,
                iso_time(move.next_at or 0),
            )


async def _log_and_get(context: Context, verb: str, name: str) -> ScheduleStatus:
    await context.audit("%s schedule %r", verb, name)
    return await get(context, PickByName(name))
