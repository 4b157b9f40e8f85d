"""What the buttons do. A change to many jobs shows its count first."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from broker_sched.model.errors import RequestFailed
from broker_sched.model.times import read_duration, spell
from broker_sched.web.bridge import call
from broker_sched.web.dashboard.formatting import counted, url
from broker_sched.web.dashboard.forms import job_filter, read_form, typed_filter
from broker_sched.web.dashboard.pages import schedule_page
from broker_sched.web.dashboard.rendering import go_to, page, within_site

_ON_ONE = {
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
_CANCELS = {
    "cancelled": "It is cancelled.",
    "pending": "The cancel is on its way to the workers.",
    "already_started": "It has started, and is being stopped.",
    "already_finished": "It had finished already.",
}
_ON_MANY = {
    "jobs.cancel_many": ("Cancel", "Cancelled"),
    "jobs.retry_many": ("Retry", "Retried"),
    "dead.replay": ("Replay", "Replayed"),
    "dead.purge": ("Purge", "Purged"),
}

router = APIRouter()


@router.post("/do/{op}")
async def do(request: Request, op: str) -> Response:
    form = await read_form(request)
    if op in _ON_ONE:
        answer = await call(request, op, {n: form[n] for n in ("id", "name") if n in form})
        return go_to(form.get("next", "/"), _ON_ONE[op] or _CANCELS[answer.outcome])
    if op in _ON_MANY:
        return await _change_many(request, op, form)
    if op == "schedules.edit":
        return await _edit(request, form)
    raise HTTPException(404)


async def _change_many(request: Request, op: str, form: QueryParams) -> Response:
    typed, place = typed_filter(form), within_site(form.get("next", "/"))
    if "selection" in form and "ids" not in typed:
        return go_to(place, "Select some jobs first.")
    params = job_filter(typed)
    if op.startswith("dead."):
        params.pop("state", None)
        params["all"] = "state" in typed  # The list of all failed jobs.
    verb, done = _ON_MANY[op]
    if op == "dead.purge" and "confirmed" in form:
        # More may have failed since the question, and nobody has seen those.
        count = (await call(request, op, params | {"dry_run": True})).count
        is_confirmed = str(count) == form["confirmed"]
    else:
        is_confirmed = "confirmed" in form
    if is_confirmed:
        count = (await call(request, op, params)).count
        return go_to(place, f"{done} {counted(count, 'job')}.")
    # Fixed now, so that jobs submitted while the question is open are left alone.
    times = {"until": spell(time.time())} | {
        name: params[name].isoformat() for name in ("since", "until") if name in params
    }
    count = (await call(request, op, params | times | {"dry_run": True})).count
    values = {"op": op, "verb": verb, "count": count, "typed": typed, "times": times}
    values["has_changed"] = "confirmed" in form
    return page(request, "confirm", next=place, **values)


async def _edit(request: Request, form: QueryParams) -> Response:
    which = {"name": form.get("name", "")}
    kind, timing = form.get("kind", "cron"), form.get("timing", "")
    changes: dict[str, Any] = {name: form[name] for name in ("misfire", "overlap") if name in form}
    try:
        if kind == "cron":
            changes |= {"cron": timing, "timezone": form.get("timezone", "").strip() or "UTC"}
        else:
            changes[kind] = read_duration(timing)
        await call(request, "schedules.edit", which | {"changes": changes})
    except (ValueError, RequestFailed) as error:
        if getattr(error, "code", "invalid_request") != "invalid_request":
            raise
        return await schedule_page(request, which, 422, problem=str(error), typed=dict(form))
    return go_to(url("/schedules/show", which), "The schedule is saved.")
