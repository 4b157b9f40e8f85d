"""Changes to many jobs. The question fixes which jobs, and the answer changes only those."""

from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from broker_sched.model.caveats import CAVEATS, caveats
from broker_sched.model.errors import RequestFailed
from broker_sched.model.selection import size_of
from broker_sched.server.operations import dashboard
from broker_sched.web.bridge import bridge_of, call
from broker_sched.web.dashboard.formatting import counted
from broker_sched.web.dashboard.forms import entered_filter, job_filter, read_form
from broker_sched.web.dashboard.job_pages import jobs_by_id
from broker_sched.web.dashboard.once import Done, once, ticket_of
from broker_sched.web.dashboard.rendering import page, redirect

_VERBS = {
    "jobs.cancel_many": ("Cancel", "Cancelled"),
    "jobs.retry_many": ("Retry", "Retried"),
    "dead.replay": ("Replay", "Replayed"),
    "dead.purge": ("Purge", "Purged"),
}
_LEFT_ALONE = "Left alone, since they no longer match or cannot be changed: {:,}."

router = APIRouter()


@router.get("/confirm/{op}")
async def ask(request: Request, op: str) -> Response:
    form = request.query_params
    params, entered, target = _params(op, form), entered_filter(form), form.get("next", "/")
    if "is_selection" in form and "ids" not in entered:
        return redirect(request, target, "Select some jobs first.")
    if await bridge_of(request).run(dashboard.is_spent, ticket_of(op, form)):
        return redirect(request, target)  # The browser has come back to an answered question.
    found = await call(request, op, params | {"dry_run": True, "select": True})
    if found.selection is None:
        raise RequestFailed(f"{found.count:,} jobs are too many at once: narrow the filter")
    jobs = await jobs_by_id(request, found.ids)
    values = {"op": op, "verb": _VERBS[op][0], "entered": entered, "form": form, "next": target}
    return page(request, "confirm", found=found, jobs=jobs, **values)


@router.post("/confirm/{op}")
async def change(request: Request, op: str) -> Response:
    form = await read_form(request)
    params, selection = _params(op, form), form.get("selection", "")

    async def act() -> Done:
        answer = await call(request, op, params | {"selection": selection})
        left_alone = size_of(selection) - answer.count
        return Done(form.get("next", "/"), report(_VERBS[op][1], answer.outcomes, left_alone))

    return await once(request, op, form, act)


def report(past_tense: str, outcomes: dict[str, int], left_alone: int) -> str:
    others = caveats(outcomes)
    plain = sum(count for name, count in outcomes.items() if name not in CAVEATS)
    sentences = [f"{past_tense} {counted(plain, 'job')}."] if plain or not others else []
    return " ".join(sentences + others + [_LEFT_ALONE.format(left_alone)] * bool(left_alone))


def _params(op: str, form: QueryParams) -> dict[str, Any]:
    if op not in _VERBS:
        raise HTTPException(404)
    params = job_filter(entered_filter(form))
    if op.startswith("dead."):
        params["all"] = params.pop("state", None) is not None  # The list of all failed jobs.
    if "selection" in form:
        # An age has moved on since the question, and no job's time of submit has.
        params = {k: v for k, v in params.items() if k not in ("since", "until")} | {"all": True}
    return params
