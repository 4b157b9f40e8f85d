"""The pages about jobs and tasks."""

from fastapi import APIRouter, Request, Response

from broker_sched.model.errors import JobNotFound, RequestFailed
from broker_sched.model.status import JobStatus, JobSummary
from broker_sched.web.bridge import call
from broker_sched.web.dashboard import charts, timeline
from broker_sched.web.dashboard.formatting import url
from broker_sched.web.dashboard.forms import (
    chosen_window,
    entered_filter,
    job_filter,
    left_behind,
    query,
)
from broker_sched.web.dashboard.rendering import for_people, live, page, redirect

_WINDOWS = {"1 h": 3600, "24 h": 86_400, "7 d": 7 * 86_400}

router = APIRouter()


@live(router, "/jobs")
async def jobs(request: Request) -> Response:
    if job_id := request.query_params.get("id", "").strip():
        return redirect(request, url("/jobs/show", id=job_id))
    entered = entered_filter(request.query_params)
    counts = (await call(request, "server.stats", {"window": 10})).counts
    try:
        found = await call(request, "jobs.list", job_filter(entered) | query(request, "cursor"))
    except RequestFailed as error:
        if error.code != "invalid_request":
            raise
        problem = for_people(str(error))
        return page(request, "jobs", 422, entered=entered, counts=counts, problem=problem)
    others = await jobs_left_behind(request, found.jobs)
    return page(request, "jobs", entered=entered, counts=counts, found=found, others=others)


async def jobs_left_behind(request: Request, listed: list[JobSummary]) -> list[JobSummary]:
    """The jobs that a refreshing page still shows, so that their rows stay true."""
    return await jobs_by_id(request, await left_behind(request, listed))


async def jobs_by_id(request: Request, ids: list[str]) -> list[JobSummary]:
    return (await call(request, "jobs.list", {"ids": ids, "limit": len(ids)})).jobs if ids else []


@live(router, "/jobs/show")
async def job(request: Request) -> Response:
    job: JobStatus = await call(request, "jobs.get", query(request, "id"))
    which = {"id": job.id}
    steps = job.has_journal and await call(request, "jobs.steps", which | query(request, "cursor"))
    return page(
        request,
        "job",
        job=job,
        logs=(await call(request, "jobs.logs", which)).logs,
        steps=steps,
        rows=steps and timeline.of_journal(steps.steps, job),
        has_items=await _has_items(request, job),
    )


async def _has_items(request: Request, job: JobStatus) -> bool:
    """Whether the job stands for a fan-out, which never runs on a worker itself."""
    if job.run_id is None or job.attempts or job.id != f"{job.run_id}/{job.step}":
        return False
    of_step = {"run_id": job.run_id, "step": job.step, "limit": 2}
    return any(each.id != job.id for each in (await call(request, "jobs.list", of_step)).jobs)


@live(router, "/dead")
async def dead(request: Request) -> Response:
    return page(request, "dead", groups=(await call(request, "dead.groups")).groups)


@live(router, "/tasks")
async def tasks(request: Request) -> Response:
    return page(request, "tasks", tasks=(await call(request, "tasks.list")).tasks)


@live(router, "/tasks/show")
async def task(request: Request) -> Response:
    params = query(request, "name") | {"window": chosen_window(request, _WINDOWS)}
    stats = await call(request, "tasks.stats", params)
    try:
        route = await call(request, "tasks.get", query(request, "name"))
    except JobNotFound:
        route = None
    limits = (await call(request, "limits.list")).limits
    groups = (await call(request, "dead.groups")).groups
    return page(
        request,
        "task",
        stats=stats,
        windows=_WINDOWS,
        charts=charts.outcome_charts(stats),
        route=route,
        limits=[each for each in limits if each.declared and stats.name in each.declared.tasks],
        groups=[each for each in groups if each.task == stats.name],
    )
