"""The operations `jobs.*`."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from broker_sched.client.submitting import convert_each
from broker_sched.engine import broadcasts, timers, waits
from broker_sched.engine.bulk import replay_job
from broker_sched.engine.cancel import cancel_job
from broker_sched.loops import first_of
from broker_sched.model import codec
from broker_sched.model.broadcast import check as check_broadcast
from broker_sched.model.errors import JobNotFound, RequestFailed, nearest
from broker_sched.model.job import Job, check_fields
from broker_sched.model.states import State
from broker_sched.model.status import JobStatus, RunSummary, Timeline
from broker_sched.model.transitions import REPLAY
from broker_sched.protocol.fleet import Heartbeat
from broker_sched.protocol.requests import (
    AllSubmitted,
    Cancelled,
    Changed,
    ChangeJobs,
    Finished,
    GetJob,
    GetLogs,
    GetSteps,
    ListJobs,
    Logs,
    MoveJob,
    Page,
    PickJob,
    ResendJobs,
    SignalJob,
    Signalled,
    SubmitJob,
    SubmitJobs,
    Submitted,
    WaitForJobs,
)
from broker_sched.server.operations import bulk, runs
from broker_sched.server.operations.context import CALLER, Context
from broker_sched.server.operations.resend import resend_lost
from broker_sched.store.database import StoreUnavailable
from broker_sched.store.queries import job_logs, job_status, jobs, keys, search, timeline, workers
from broker_sched.store.sql import Connection

T = TypeVar("T")

_SHORT_JOB_SECONDS = 0.02


async def submit(context: Context, params: SubmitJob) -> Submitted:
    (answer,) = (await submit_many(context, SubmitJobs([params]))).jobs
    await context.audit_if_by_person("submitted job %r of task %r", answer.id, params.task)
    return answer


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


async def broadcast(context: Context, params: Job) -> RunSummary:
    try:
        check_fields(params)
        check_broadcast(params)
    except ValueError as error:
        raise RequestFailed(f"the job is invalid: {error}") from None
    await context.try_to_hear_workers()
    fleet = await context.database.read(workers.live, time.time())
    plan = await asyncio.to_thread(broadcasts.plan, params, fleet)
    if not plan.slices:
        raise RequestFailed(_why_nobody_gets(params, fleet), "not_found")
    return await runs.start(context, plan)


def _why_nobody_gets(job: Job, fleet: list[Heartbeat]) -> str:
    known = {task for beat in fleet for task in beat.tasks}
    if job.task not in known:
        return f"no live worker has task {job.task!r}{nearest(job.task, known)}"
    if not any(job.task in beat.tasks and job.queue in (None, *beat.queues) for beat in fleet):
        return f"no live worker that has task {job.task!r} serves queue {job.queue!r}"
    return (
        f"no worker that has task {job.task!r} can take a broadcast: it is of release 0.1, "
        "or its log says why it has no inbox"
    )


async def get(context: Context, params: GetJob) -> JobStatus:
    if params.wait:
        await wait(context, WaitForJobs([params.id], params.wait))
    return await _read_job(context, params.id, lambda c: job_status.status(c, params.id))


async def _read_job(context: Context, job_id: str, read: Callable[[Connection], T | None]) -> T:
    """`read` returns None if the store lacks the job, whose copy may still be on its way."""
    if (found := await context.database.read(read)) is None:
        await context.catch_up_or_refuse()
        found = await context.database.read(read)
    if found is None:
        raise JobNotFound(f"there is no job {job_id!r}")
    return found


async def wait(context: Context, params: WaitForJobs) -> Finished:
    """Answers as soon as one job is final, or surely missing."""
    deadline = asyncio.get_running_loop().time() + params.wait
    is_caught_up = False

    async def catch_up() -> None:
        nonlocal is_caught_up
        # A new job's copy may be recorded together with its end, and then needs no commit.
        await asyncio.sleep(min(_SHORT_JOB_SECONDS, params.wait / 2))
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
    if await _cancel_former_holders(context, params) and answer.outcome != "already_started":
        answer.outcome = "pending"
    await context.audit(
        "cancel of job %r: %s", params.id or (params.task, params.key), answer.outcome
    )
    return answer


async def _cancel_former_holders(context: Context, pick: PickJob) -> bool:
    """Cancels the jobs that have given up a key and are unfinished. Says if there were any."""
    task, key = pick.task, pick.key
    if not (task and key) or not await context.database.read(
        keys.has_unfinished_former_holders, task, key
    ):
        return False
    await bulk.change_all(context, bulk.CANCEL, ChangeJobs(task=task, key=key), [None], logs=False)
    return True


async def cancel_many(context: Context, params: ChangeJobs) -> Changed:
    if params.state is not None and params.state.is_final:
        raise RequestFailed(f"a job that is {params.state} cannot be cancelled - at `$.state`")
    return await bulk.change_all(context, bulk.CANCEL, params, [params.state])


async def retry(context: Context, params: PickJob) -> JobStatus:
    await context.catch_up_or_refuse()
    job_id = await context.transactions.run(replay_job, params)
    await context.audit("retried job %r", job_id)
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
    await context.audit("moved job %r", job_id)
    return await get(context, GetJob(job_id))


async def signal(context: Context, params: SignalJob) -> Signalled:
    try:
        answer = await context.transactions.run(waits.signal, params)
    except JobNotFound:
        await context.catch_up_or_refuse()
        answer = await context.transactions.run(waits.signal, params)
    await context.audit_if_by_person("sent signal %r to job %r", params.name, answer.id)
    return answer


async def steps(context: Context, params: GetSteps) -> Timeline:
    await context.try_to_catch_up()
    return await _read_job(context, params.id, lambda c: timeline.page(c, params))


async def logs(context: Context, params: GetLogs) -> Logs:
    return Logs(await _read_job(context, params.id, lambda c: job_logs.read(c, params.id)))
