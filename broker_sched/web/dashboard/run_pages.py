"""The pages about runs, and the list of schedules."""

import asyncio
import heapq

from fastapi import APIRouter, Request, Response

from broker_sched.model.workflow import job_id
from broker_sched.server.operations import dashboard
from broker_sched.web.bridge import bridge_of, call
from broker_sched.web.dashboard import graph, timeline
from broker_sched.web.dashboard.forms import left_behind, query
from broker_sched.web.dashboard.job_pages import jobs_by_id
from broker_sched.web.dashboard.rendering import live, page

_MOST_LISTED = 100

router = APIRouter()


@live(router, "/runs")
async def runs(request: Request) -> Response:
    entered = query(request, "state", "name", "schedule")
    found = await call(request, "runs.list", entered | query(request, "cursor"))
    ids = await left_behind(request, found.runs)
    others = ids and (await call(request, "runs.list", {"ids": ids, "limit": len(ids)})).runs
    return page(request, "runs", entered=entered, found=found, others=others)


@live(router, "/runs/show")
async def run(request: Request) -> Response:
    run = await call(request, "runs.get", query(request, "id") | {"limit": 0})
    outline = await bridge_of(request).run(dashboard.outline, run.id)
    listed = heapq.nsmallest(_MOST_LISTED, outline.steps, key=lambda step: step.attention)
    ids = [job_id(run.id, step.name) for step in listed if step.state != "succeeded"]
    troubled = await jobs_by_id(request, ids)
    # On a thread, since a large run would hold up every other request.
    drawn = await asyncio.to_thread(graph.of_run, outline.steps, request.query_params.get("step"))
    rows = await asyncio.to_thread(timeline.of_run, outline.steps, run)
    return page(
        request,
        "run",
        run=run,
        outline=outline,
        graph=drawn,
        rows=rows,
        most_rows=timeline.MOST_ROWS,
        listed=listed,
        job_of_step={job.step: job for job in troubled},
    )


@live(router, "/schedules")
async def schedules(request: Request) -> Response:
    found = await call(request, "schedules.list", query(request, "cursor"))
    return page(request, "schedules", found=found)
