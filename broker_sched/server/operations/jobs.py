"""`jobs.*`"""

import asyncio

from broker_sched.loops import first_of
from broker_sched.model.control import (
    Cancelled,
    Finished,
    GetJob,
    ListJobs,
    MoveJob,
    Page,
    PickJob,
    WaitForJobs,
)
from broker_sched.model.errors import JobNotFound
from broker_sched.model.status import JobStatus
from broker_sched.server.operations.context import Context, log
from broker_sched.store import reading, runs, timing


async def get(context: Context, params: GetJob) -> JobStatus:
    if params.wait:
        await wait(context, WaitForJobs([params.id], params.wait))
    if (status := await context.database.read(reading.status, params.id)) is None:
        await context.catch_up()
        status = await context.database.read(reading.status, params.id)
    if status is None:
        raise JobNotFound(f"there is no job {params.id!r}")
    return status


async def wait(context: Context, params: WaitForJobs) -> Finished:
    """Answers as soon as one job is final, or surely missing."""
    deadline = asyncio.get_running_loop().time() + params.wait
    is_caught_up = False

    async def catch_up() -> None:
        nonlocal is_caught_up
        await context.caught_up()
        is_caught_up = True

    with context.waiters.watching(params.ids) as ended:
        while True:
            ended.clear()
            is_sure = is_caught_up
            found = await context.database.read(reading.finished, params.ids)
            if found.jobs or (found.missing and is_sure):
                return Finished(found.jobs, found.missing if is_sure else [], found.aliases)
            try:
                async with asyncio.timeout_at(deadline):
                    await (first_of(ended.wait(), catch_up()) if found.missing else ended.wait())
            except TimeoutError:
                return Finished([], [])


async def list_(context: Context, params: ListJobs) -> Page:
    await context.freshen()
    return await context.database.read(reading.page, params, params.state)


async def cancel(context: Context, params: PickJob) -> Cancelled:
    await context.freshen(2)
    answer = await context.turns.take(runs.cancel_job_or_fan_out, params)
    log.info("cancel of job %r: %s", params.id or (params.task, params.key), answer.outcome)
    return answer


async def move(context: Context, params: MoveJob) -> JobStatus:
    if await context.database.read(reading.find, params) is None:
        await context.catch_up()
    return await get(context, GetJob(await context.turns.take(timing.move, params)))
