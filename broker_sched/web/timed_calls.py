"""`POST /schedule` and `GET /status`: timed HTTP calls, as Schedulo's clients make them."""

import uuid
from datetime import datetime
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta

from broker_sched.model import codec
from broker_sched.model.errors import JobNotFound, RequestFailed
from broker_sched.model.states import State
from broker_sched.model.status import JobStatus
from broker_sched.protocol.requests import Moment
from broker_sched.web.api import json_response, read_body
from broker_sched.web.bridge import call

TASK = "http.request"

router = APIRouter()


class TimedCall(msgspec.Struct, forbid_unknown_fields=True):
    endpoint: Annotated[str, Meta(pattern=r"^\s*[Hh][Tt][Tt][Pp][Ss]?://[^\s/]")]
    scheduled_at: Moment
    method: Annotated[str, Meta(pattern=r"^\s*[A-Za-z]{0,20}\s*$")] | None = None
    bearer_token: str | None = None
    payload: Any = None


class TimedCallStatus(msgspec.Struct, omit_defaults=True):
    task_id: str
    endpoint: str | None
    scheduled_at: datetime
    picked_at: datetime | None = None
    started_at: datetime | None = None
    completed_at: datetime | None = None
    failed_at: datetime | None = None


_READER = codec.Reader(TimedCall, "request")


@router.post("/schedule")
async def schedule(request: Request) -> Response:
    given: TimedCall = await read_body(request, _READER)
    status = TimedCallStatus(str(uuid.uuid4()), given.endpoint.strip(), given.scheduled_at)
    kwargs = {
        "url": status.endpoint,
        "method": (given.method or "").strip() or "POST",
        "bearer_token": given.bearer_token or None,
        "payload": given.payload,
    }
    job = {"id": status.task_id, "task": TASK, "kwargs": kwargs, "run_at": given.scheduled_at}
    await call(request, "jobs.submit", job)
    return json_response(status)


@router.get("/status")
async def status(request: Request) -> Response:
    if not (task_id := request.query_params.get("task_id", "").strip()):
        raise RequestFailed("the request is missing required field `task_id`")
    job: JobStatus = await call(request, "jobs.get", {"id": task_id})
    if job.task != TASK:
        raise JobNotFound(f"job {task_id!r} is no timed HTTP call")
    kwargs = (job.job or {}).get("kwargs")
    has_succeeded = job.state is State.SUCCEEDED
    return json_response(
        TimedCallStatus(
            task_id=job.id,
            endpoint=kwargs.get("url") if isinstance(kwargs, dict) else None,
            scheduled_at=job.run_at or job.submitted_at,
            picked_at=job.picked_at,
            started_at=job.started_at,
            completed_at=job.finished_at if has_succeeded else None,
            failed_at=job.finished_at if job.state.is_final and not has_succeeded else None,
        )
    )
