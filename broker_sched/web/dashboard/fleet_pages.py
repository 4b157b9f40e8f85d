"""The pages about the whole fleet: the overview, workers, queues, limits, tenants and the logs."""

from fastapi import APIRouter, Request, Response

from broker_sched.model.errors import JobNotFound
from broker_sched.web.bridge import call
from broker_sched.web.dashboard import charts
from broker_sched.web.dashboard.forms import chosen_window, query
from broker_sched.web.dashboard.job_pages import jobs_left_behind
from broker_sched.web.dashboard.rendering import live, page

_WINDOWS = {"10 min": 600, "1 h": 3600, "24 h": 86_400}

router = APIRouter()


@live(router, "/")
async def overview(request: Request) -> Response:
    stats = await call(request, "server.stats", {"window": chosen_window(request, _WINDOWS)})
    return page(
        request,
        "overview",
        stats=stats,
        windows=_WINDOWS,
        charts=charts.overview_charts(stats),
        queues=(await call(request, "queues.list")).queues,
        workers=(await call(request, "workers.list")).workers,
    )


@live(router, "/workers")
async def workers(request: Request) -> Response:
    return page(request, "workers", workers=(await call(request, "workers.list")).workers)


@live(router, "/workers/show")
async def worker(request: Request) -> Response:
    name = request.query_params.get("name", "")
    fleet = (await call(request, "workers.list")).workers
    if (found := next((each for each in fleet if each.name == name), None)) is None:
        raise JobNotFound(f"worker {name!r} has stopped, or was never there")
    running = await call(request, "jobs.list", {"worker": name, "state": "running"})
    others = await jobs_left_behind(request, running.jobs)
    return page(request, "worker", worker=found, running=running, others=others)


@live(router, "/queues")
async def queues(request: Request) -> Response:
    queues = (await call(request, "queues.list")).queues
    return page(
        request, "queues", queues=queues, workers=(await call(request, "workers.list")).workers
    )


@live(router, "/limits")
async def limits(request: Request) -> Response:
    return page(request, "limits", limits=(await call(request, "limits.list")).limits)


@live(router, "/tenants")
async def tenants(request: Request) -> Response:
    return page(request, "tenants", backlogs=(await call(request, "queues.backlogs")).backlogs)


@live(router, "/repairs")
async def repairs(request: Request) -> Response:
    return page(
        request,
        "repairs",
        aside=await call(request, "aside.list", query(request, "cursor")),
        repairs=await call(request, "audit.list", {"repairs": True, "limit": 20}),
    )


@live(router, "/audit")
async def audit(request: Request) -> Response:
    given = {"repairs": True} if request.query_params.get("repairs") else {}
    found = await call(request, "audit.list", given | query(request, "cursor"))
    return page(request, "audit", found=found, given=given)
