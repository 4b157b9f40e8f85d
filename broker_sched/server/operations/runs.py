"""The operations `runs.*`."""

import asyncio
import contextlib

from broker_sched.engine.cancel import cancel_run
from broker_sched.engine.workflows import runs
from broker_sched.model import workflow
from broker_sched.model.status import RunStatus, RunSummary
from broker_sched.protocol.headers import traceparent_in
from broker_sched.protocol.requests import Cancelled, GetRun, ListRuns, PickRun, RunPage
from broker_sched.server.operations.context import CALLER, Context, log_change
from broker_sched.store.queries import run_status


async def submit(context: Context, params: workflow.WorkflowData) -> RunSummary:
    graph = await asyncio.to_thread(workflow.check, params)
    parent = traceparent_in(CALLER.get().headers)
    run_id = await context.transactions.run(runs.submit, params, graph, traceparent=parent)
    return await context.database.read(run_status.summary, run_id)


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
    log_change("cancel of run %r: %s", params.id, answer.outcome)
    return answer


async def resume(context: Context, params: PickRun) -> RunSummary:
    await context.try_to_catch_up(2)
    await context.transactions.run(runs.resume, params.id)
    log_change("resumed run %r", params.id)
    return await context.database.read(run_status.summary, params.id)
