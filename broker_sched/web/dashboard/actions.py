"""The buttons that act on one thing, and what each reports."""

from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from broker_sched.model.errors import JobNotFound
from broker_sched.model.states import State
from broker_sched.web.bridge import call
from broker_sched.web.dashboard.forms import read_form
from broker_sched.web.dashboard.once import Done, once

# By operation: the notice for its usual outcome. `_other_outcome` knows the rest.
_NOTICES = {
    "jobs.cancel": "Job {} is cancelled.",
    "jobs.retry": "Job {} will run again.",
    "runs.cancel": "Run {} is cancelled.",
    "runs.resume": "Run {} is resumed.",
    "schedules.pause": "Schedule {} is paused.",
    "schedules.resume": "Schedule {} is resumed.",
    "schedules.trigger": "Schedule {} is triggered.",
    "queues.pause": "Queue {} is paused. Running jobs go on.",
    "queues.resume": "Queue {} is resumed.",
    "limits.reset": "Limit {} has the code's values again.",
    "aside.retry": "{} was tried again. If it fails, it comes back to this list.",
    "aside.discard": "{} is discarded.",
}
_CANCEL_NOTICES = {
    "pending": "The cancel of {} is on its way to the workers.",
    "already_started": "{} has started, and is told to stop. A task on a thread may still finish.",
    "already_finished": "{} had finished already.",
}
_TICK_NOTICES = {
    State.SKIPPED: "The tick of {} was skipped: an earlier one runs, or no worker takes it.",
    State.WAITING: "Schedule {} is triggered, and its tick waits.",
}

router = APIRouter()


@router.post("/do/{op}")
async def do(request: Request, op: str) -> Response:
    if op not in _NOTICES:
        raise HTTPException(404)
    form = await read_form(request)
    field = "name" if "name" in form else "id"
    name = form.get(field, "")

    async def act() -> Done:
        answer = await call(request, op, {"ids": [name]} if "aside" in op else {field: name})
        notice = await _other_outcome(request, op, answer) or _NOTICES[op]
        return Done(form.get("next", "/"), notice.format(f"“{name}”"))

    return await once(request, op, form, act)


async def _other_outcome(request: Request, op: str, answer: Any) -> str | None:
    match op:
        case "jobs.cancel" | "runs.cancel":
            return _CANCEL_NOTICES.get(answer.outcome)
        case "jobs.retry" if answer.state is State.EXPIRED:
            return "Job {} has expired, so it does not run again."
        case "runs.resume" if answer.state.is_final:
            return f"Run {{}} has ended as {answer.state}, with nothing to run again."
        case "schedules.trigger":
            return _TICK_NOTICES.get(await _state_of_tick(request, answer.ids[0]))
        case "aside.retry" if not answer.count:
            return "{} has failed again, or is no longer set aside."
        case "aside.discard" if not answer.count:
            return "{} is no longer set aside, so nothing was discarded."
    return None


async def _state_of_tick(request: Request, tick_id: str) -> State:
    try:
        tick = await call(request, "runs.get", {"id": tick_id, "limit": 0})
    except JobNotFound:
        tick = await call(request, "jobs.get", {"id": tick_id})
    return State(tick.state)
