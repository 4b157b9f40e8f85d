"""The operations `schedules.*`."""

import asyncio

from broker_sched.engine.schedules import definitions
from broker_sched.model.errors import RequestFailed
from broker_sched.model.schedule import Schedule, ScheduleStatus, check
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
from broker_sched.server.operations.context import Context, log_change
from broker_sched.store.queries import schedules


async def put(context: Context, params: Schedule) -> ScheduleStatus:
    await context.transactions.run(definitions.put, [await asyncio.to_thread(check, params)])
    return await _log_and_get(context, "saved", params.name)


async def edit(context: Context, params: EditSchedule) -> ScheduleStatus:
    await context.transactions.run(definitions.edit, params)
    return await _log_and_get(context, "edited", params.name)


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
    log_change("triggered schedule %r", params.name)
    return Ticked(ids)


async def backfill(context: Context, params: Backfill) -> Ticked:
    ids = await context.transactions.run(definitions.backfill, params)
    log_change("backfilled schedule %r; new ticks: %d", params.name, len(ids))
    return Ticked(ids)


async def remove(context: Context, params: PickByName) -> Changed:
    await context.transactions.run(definitions.remove, params.name)
    log_change("removed schedule %r", params.name)
    return Changed(1)


async def sync(context: Context, params: SyncSchedules) -> Synced:
    if len({schedule.name for schedule in params.schedules}) < len(params.schedules):
        raise RequestFailed("two schedules have the same name")
    checked = await asyncio.to_thread(lambda: [check(schedule) for schedule in params.schedules])
    return await context.transactions.run(definitions.sync, params.app, checked)


async def _log_and_get(context: Context, verb: str, name: str) -> ScheduleStatus:
    log_change("%s schedule %r", verb, name)
    return await get(context, PickByName(name))
