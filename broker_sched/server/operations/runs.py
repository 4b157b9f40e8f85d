"""The operations `runs.*`."""

import asyncio
import contextlib

from broker_sched.engine.cancel import cancel_run
from broker_sched.engine.workflows import preparing, runs
from broker_sched.model import workflow
from broker_sched.model.continuation import RUN, subject
from broker_sched.model.errors import RequestFailed
from broker_sched.model.status import RunStatus, RunSummary
from broker_sched.protocol.headers import traceparent_in
from broker_sched.protocol.requests import Cancelled, GetRun, ListRuns, PickRun, RunPage
from broker_sched.server.operations.context import CALLER, Context
from broker_sched.store.queries import run_status, set_aside
from broker_sched.store.queries import runs as stored_runs
from broker_sched.store.sql import Connection


async def submit(context: Context, params: workflow.WorkflowData) -> RunSummary:
    return await start(context, await asyncio.to_thread(preparing.plan, params))


async def start(context: Context, plan: preparing.Plan) -> RunSummary:
    params = plan.data
    if params.id is not None and len(plan.slices) > 1:  # The transaction checks only the first.
        await context.database.read_slowly(runs.refuse_taken_ids, params.id, params.steps)
    parent = traceparent_in(CALLER.get().headers)
    run_id = await context.transactions.run(runs.submit, plan, traceparent=parent)
    await context.audit_if_by_person("started run %r of %r", run_id, params.name)
    return await _summary_once_prepared(context, run_id)


async def get(context: Context, params: GetRun) -> RunStatus:
    deadline = asyncio.get_running_loop().time() + params.wait
    with context.waiters.watching([params.id]) as ended, contextlib.suppress(TimeoutError):
        while not (await context.database.read(run_status.summary, params.id)).state.is_final:
            async with asyncio.timeout_at(deadline):
                await ended.wait()
            ended.clear()
    return await context.database.read(run_status.status, params)


async def list_(context: Context, params: ListRuns) -> RunPage:
    return await context.database.read(run_status.page, params)


async def cancel(context: Context, params: PickRun) -> Cancelled:
    await context.try_to_catch_up(2)
    answer = await context.transactions.run(cancel_run, params.id)
    await context.audit("cancel of run %r: %s", params.id, answer.outcome)
    return answer


async def resume(context: Context, params: PickRun) -> RunSummary:
    await context.try_to_catch_up(2)
    await context.transactions.run(runs.resume, params.id)
    await context.audit("resumed run %r", params.id)
    return await _summary_once_prepared(context, params.id)


async def _summary_once_prepared(context: Context, run_id: str) -> RunSummary:
    """Waits until all of a run's steps are written, so that the caller can ask for any of them."""

    def read(connection: Connection) -> RunSummary | None:
        if not stored_runs.get(connection, run_id).unprepared:
            return run_status.summary(connection, run_id)
        if failed := set_aside.get(connection, subject(RUN, run_id)):
            raise RequestFailed(f"run {run_id!r} is set aside: {failed.cause}", "conflict")
        return None

    while (summary := await context.database.read(read)) is None:
        await asyncio.sleep(0.05)
    return summary
