"""The operations `jobs.*`."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any

from broker_sched.client.submitting import convert_each
from broker_sched.engine import timers
from broker_sched.engine.bulk import replay_job
from broker_sched.engine.cancel import cancel_job
from broker_sched.loops import first_of
from broker_sched.model import codec
from broker_sched.model.errors import JobNotFound, RequestFailed
from broker_sched.model.job import Job
from broker_sched.model.states import State
from broker_sched.model.status import JobStatus
from broker_sched.model.transitions import REPLAY
from broker_sched.protocol.requests import (
    AllSubmitted,
    Cancelled,
    Changed,
    ChangeJobs,
    Finished,
    GetJob,
    ListJobs,
    MoveJob,
    Page,
    PickJob,
    ResendJobs,
    SubmitJobs,
    Submitted,
    WaitForJobs,
)
from broker_sched.server.operations import bulk
from broker_sched.server.operations.context import CALLER, Context, log_change
from broker_sched.server.operations.resend import resend_lost
from broker_sched.store.database import StoreUnavailable
from broker_sched.store.queries import job_status, jobs, search


async def submit(context: Context, params: Job) -> Submitted:
    return (await submit_many(context, SubmitJobs([params]))).jobs[0]


async def submit_many(context: Context, params: SubmitJobs) -> AllSubmitted:
    """Through the broker, as a client does, so that a confirm means the same."""

    async def ask(op: str, params: Mapping[str, Any], timeout: float | None) -> Any:
        return await asyncio.wait_for(context.carry_out(op, codec.encode(params)), timeout)

    if len(params.jobs) > 100:
        checked = await asyncio.to_thread(convert_each, params.jobs, context.builder.check)
    else:
        checked = convert_each(params.jobs, context.builder.check)
    messages = await context.builder.build_async(checked, ask)
    with context.builder.publishing(messages, CALLER.get().headers or {}):
        await context.session.submit(messages)
    held = [job_id for job_id, message in messages if message.exchange == context.names.admit]
    known: dict[str, Submitted] = {}
    if held:
        await context.try_to_catch_up(2)
        with contextlib.suppress(StoreUnavailable):  # They are safe in the broker all the same.
            known = await context.database.read(job_status.submitted, held)
    states = dict.fromkeys(held, State.WAITING)
    return AllSubmitted(
        [known.get(its) or Submitted(its, states.get(its, State.QUEUED)) for its, _ in messages]
    )


async def get(context: Context, params: GetJob) -> JobStatus:
    if params.wait:
        await wait(context, WaitForJobs([params.id], params.wait))
    if (status := await context.database.read(job_status.status, params.id)) is None:
        await context.catch_up_or_refuse()
        status = await context.database.read(job_status.status, params.id)
    if status is None:
        raise JobNotFound(f"there is no job {params.id!r}")
    return status


async def wait(context: Context, params: WaitForJobs) -> Finished:
    """Answers as soon as one job is final, or surely missing."""
    deadline = asyncio.get_running_loop().time() + params.wait
    is_caught_up = False

    async def catch_up() -> None:
        nonlocal is_caught_up
        await context.catch_up()
        is_caught_up = True

    watched = set(params.ids)
    while True:
        with context.waiters.watching(watched) as ended:
            is_sure = is_caught_up
            found = await context.database.read(job_status.finished, params.ids)
            if found.jobs or (found.missing and is_sure):
                return Finished(found.jobs, found.missing if is_sure else [], found.aliases)
            if not watched.issuperset(found.aliases.values()):
                watched = watched.union(found.aliases.values())  # A duplicate ends with its job.
                continue
            try:
                async with asyncio.timeout_at(deadline):
                    await (first_of(ended.wait(), catch_up()) if found.missing else ended.wait())
            except TimeoutError:
                return Finished([], [])


async def list_(context: Context, params: ListJobs) -> Page:
    await context.try_to_catch_up()
    return await context.database.read(search.page, params, params.state)


async def cancel(context: Context, params: PickJob) -> Cancelled:
    await context.try_to_catch_up(2)
    answer = await context.transactions.run(cancel_job, params)
    log_change("cancel of job %r: %s", params.id or (params.task, params.key), answer.outcome)
    return answer


async def cancel_many(context: Context, params: ChangeJobs) -> Changed:
    if params.state is not None and params.state.is_final:
        raise RequestFailed(f"a job that is {params.state} cannot be cancelled - at `$.state`")
    return await bulk.change_all(context, bulk.CANCEL, params, [params.state])


async def retry(context: Context, params: PickJob) -> JobStatus:
    await context.catch_up_or_refuse()
    job_id = await context.transactions.run(replay_job, params)
    log_change("retried job %r", job_id)
    return await get(context, GetJob(job_id))


async def retry_many(context: Context, params: ChangeJobs) -> Changed:
    """Somebody meant each cancel, so cancelled jobs are taken only by id or by their state."""
    if params.state is None:
        states = REPLAY.sources if params.ids else (State.FAILED,)
    elif params.state in REPLAY.sources:
        states = (params.state,)
    else:
        raise RequestFailed("only failed or cancelled jobs can be retried - at `$.state`")
    return await bulk.change_all(context, bulk.REPLAY, params, states)


async def resend(context: Context, params: ResendJobs) -> Changed:
    return await resend_lost(context, params)


async def move(context: Context, params: MoveJob) -> JobStatus:
    if await context.database.read(jobs.find, params) is None:
        await context.catch_up_or_refuse()
    job_id = await context.transactions.run(timers.move, params)
    log_change("moved job %r", job_id)
    return await get(context, GetJob(job_id))
