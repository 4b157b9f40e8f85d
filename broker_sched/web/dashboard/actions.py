"""What the buttons do. A change to many jobs shows its count first."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from broker_sched.model.errors import RequestFailed
from broker_sched.model.times import iso_time, read_duration
from broker_sched.web.bridge import call
from broker_sched.web.dashboard.formatting import counted, url
from broker_sched.web.dashboard.forms import entered_filter, job_filter, read_form
from broker_sched.web.dashboard.pages import schedule_page
from broker_sched.web.dashboard.rendering import page, redirect, within_site

# The operations on one thing, with the banner that follows. A cancel's depends on its outcome.
_BANNERS = {
    "jobs.cancel": None,
    "jobs.retry": "The job will run again.",
    "runs.cancel": None,
    "runs.resume": "The run is resumed.",
    "schedules.pause": "The schedule is paused.",
    "schedules.resume": "The schedule is resumed.",
    "schedules.trigger": "The schedule is triggered.",
    "queues.pause": "The queue is paused. Running jobs go on.",
    "queues.resume": "The queue is resumed.",
}
_CANCEL_BANNERS = {
    "cancelled": "It is cancelled.",
    "pending": "The cancel is on its way to the workers.",
    "already_started": "It has started, and is being stopped.",
    "already_finished": "It had finished already.",
}
_BULK_VERBS = {
    "jobs.cancel_many": ("Cancel", "Cancelled"),
    "jobs.retry_many": ("Retry", "Retried"),
    "dead.replay": ("Replay", "Replayed"),
    "dead.purge": ("Purge", "Purged"),
}

router = APIRouter()


@router.post("/do/{op}")
async def do(request: Request, op: str) -> Response:
    form = await read_form(request)
    if op in _BANNERS:
        answer = await call(request, op, {n: form[n] for n in ("id", "name") if n in form})
        return redirect(form.get("next", "/"), _BANNERS[op] or _CANCEL_BANNERS[answer.outcome])
    if op in _BULK_VERBS:
        return await _change_many(request, op, form)
    if op == "schedules.edit":
        return await _edit_schedule(request, form)
    raise HTTPException(404)


async def _change_many(request: Request, op: str, form: QueryParams) -> Response:
    """Shows how many jobs match and asks, or changes them if the form is the confirmation."""
    entered = entered_filter(form)
    target = within_site(form.get("next", "/"))
    if "selection" in form and "ids" not in entered:
        return redirect(target, "Select some jobs first.")
    params = job_filter(entered)
    if op.startswith("dead."):
        params.pop("state", None)
        params["all"] = "state" in entered  # The list of all failed jobs.
    verb, done = _BULK_VERBS[op]
    if op == "dead.purge" and "confirmed" in form:
        # More may have failed since the question, and nobody has seen those.
        count = (await call(request, op, params | {"dry_run": True})).count
        is_confirmed = str(count) == form["confirmed"]
    else:
        is_confirmed = "confirmed" in form
    if is_confirmed:
        count = (await call(request, op, params)).count
        return redirect(target, f"{done} {counted(count, 'job')}.")
    # The times become absolute, so that jobs submitted while the question is open are left alone.
    times = {"until": iso_time(time.time())} | {
        name: params[name].isoformat() for name in ("since", "until") if name in params
    }
    count = (await call(request, op, params | times | {"dry_run": True})).count
    return page(
        request,
        "confirm",
        next=target,
        op=op,
        verb=verb,
        count=count,
        entered=entered,
        times=times,
        has_changed="confirmed" in form,
    )


async def _edit_schedule(request: Request, form: QueryParams) -> Response:
    selector = {"name": form.get("name", "")}
    kind = form.get("kind", "cron")
    timing = form.get("timing", "")
    changes: dict[str, Any] = {name: form[name] for name in ("misfire", "overlap") if name in form}
    try:
        if kind == "cron":
            changes |= {"cron": timing, "timezone": form.get("timezone", "").strip() or "UTC"}
        else:
            changes[kind] = read_duration(timing)
        await call(request, "schedules.edit", selector | {"changes": changes})
    except (ValueError, RequestFailed) as error:
        if getattr(error, "code", "invalid_request") != "invalid_request":
            raise
        return await schedule_page(request, selector, 422, problem=str(error), entered=dict(form))
    return redirect(url("/schedules/show", selector), "The schedule is saved.")
