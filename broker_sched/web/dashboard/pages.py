"""One function for each page."""

from typing import Any

from fastapi import APIRouter, Request, Response

from broker_sched.model.errors import RequestFailed
from broker_sched.web.bridge import bridge_of, call
from broker_sched.web.dashboard import charts, graph
from broker_sched.web.dashboard.formatting import url
from broker_sched.web.dashboard.forms import entered_filter, job_filter
from broker_sched.web.dashboard.rendering import page, redirect

_WINDOWS = {"10 min": 600, "1 h": 3600, "24 h": 86_400}

router = APIRouter()


def _query(request: Request, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := request.query_params.get(name))}


def _trace_url(request: Request, trace_id: str | None) -> str | None:
    pattern = bridge_of(request).settings.trace_url
    return pattern.replace("{trace_id}", trace_id) if pattern and trace_id else None


@router.get("/")
async def overview(request: Request) -> Response:
    chosen = request.query_params.get("window")
    window = next((seconds for seconds in _WINDOWS.values() if str(seconds) == chosen), 600)
    stats = await call(request, "server.stats", {"window": window})
    return page(
        request,
        "overview",
        stats=stats,
        windows=_WINDOWS,
        charts=charts.overview_charts(stats),
        queues=(await call(request, "queues.list")).queues,
        workers=(await call(request, "workers.list")).workers,
        server=await call(request, "server.get"),
    )


@router.get("/jobs")
async def jobs(request: Request) -> Response:
    if job_id := request.query_params.get("id", "").strip():
        return redirect(url("/jobs/show", id=job_id))
    entered = entered_filter(request.query_params)
    found = problem = None
    try:
        found = await call(request, "jobs.list", job_filter(entered) | _query(request, "cursor"))
    except RequestFailed as error:
        if error.code != "invalid_request":
            raise
        problem = str(error)
    counts = (await call(request, "server.stats", {"window": 10})).counts
    status = 422 if problem else 200
    return page(
        request, "jobs", status, entered=entered, found=found, problem=problem, counts=counts
    )


@router.get("/jobs/show")
async def job(request: Request) -> Response:
    job = await call(request, "jobs.get", _query(request, "id"))
    return page(request, "job", job=job, trace_url=_trace_url(request, job.trace_id))


@router.get("/dead")
async def dead(request: Request) -> Response:
    return page(request, "dead", groups=(await call(request, "dead.groups")).groups)


@router.get("/runs")
async def runs(request: Request) -> Response:
    entered = _query(request, "state", "name", "schedule")
    found = await call(request, "runs.list", entered | _query(request, "cursor"))
    return page(request, "runs", entered=entered, found=found)


@router.get("/runs/show")
async def run(request: Request) -> Response:
    run = await call(request, "runs.get", _query(request, "id", "cursor"))
    trace_url = _trace_url(request, run.trace_id)
    return page(request, "run", run=run, graph=graph.lay_out(run.steps), trace_url=trace_url)


@router.get("/schedules")
async def schedules(request: Request) -> Response:
    found = await call(request, "schedules.list", _query(request, "cursor"))
    return page(request, "schedules", found=found)


@router.get("/schedules/show")
async def schedule(request: Request) -> Response:
    return await schedule_page(request, _query(request, "name"))


async def schedule_page(
    request: Request, selector: dict[str, Any], code: int = 200, **values: Any
) -> Response:
    found = await call(request, "schedules.get", selector)
    op = "runs.list" if "workflow" in found.schedule else "jobs.list"
    ticks = await call(request, op, {"schedule": found.name, "limit": 10})
    return page(request, "schedule", code, schedule=found, ticks=ticks, **values)


@router.get("/workers")
async def workers(request: Request) -> Response:
    return page(request, "workers", workers=(await call(request, "workers.list")).workers)


@router.get("/queues")
async def queues(request: Request) -> Response:
    return page(request, "queues", queues=(await call(request, "queues.list")).queues)
