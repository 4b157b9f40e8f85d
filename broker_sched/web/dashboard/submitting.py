"""The forms that submit a job and send a signal."""

import json
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.datastructures import QueryParams

from broker_sched.model import codec
from broker_sched.model.broadcast import INBOX
from broker_sched.model.errors import RequestFailed
from broker_sched.model.job import new_id
from broker_sched.model.masking import MASK, has_hidden_secret
from broker_sched.model.status import JobStatus
from broker_sched.model.times import read_duration
from broker_sched.web.bridge import call, refuse_if_read_only
from broker_sched.web.dashboard.formatting import url
from broker_sched.web.dashboard.forms import read_form
from broker_sched.web.dashboard.once import Done, once
from broker_sched.web.dashboard.rendering import for_people, page

_JSON_FIELDS = ("args", "kwargs", "meta")
_KEPT_FIELDS = ("description", "timeout", "max_retries")
"""What a job that is run again takes over unseen. Not its fair key, which an edit may outdate."""

router = APIRouter()


@router.get("/submit")
async def submit_form(request: Request) -> Response:
    refuse_if_read_only(request)
    values = {"task": request.query_params.get("task", "")}
    if job_id := request.query_params.get("like"):
        values = _fields_like(await call(request, "jobs.get", {"id": job_id}))
    return await _submit_page(request, values)


@router.post("/submit")
async def submit(request: Request) -> Response:
    form = await read_form(request)

    async def act() -> Done:
        job = _job(form) | {"id": new_id()}
        if form.get("like"):
            original = (await call(request, "jobs.get", {"id": form["like"]})).job or {}
            job |= {name: original[name] for name in _KEPT_FIELDS if name in original}
            if has_hidden_secret([job.get(name) for name in _JSON_FIELDS]):
                raise RequestFailed(
                    f"{MASK} stands for a hidden secret: type it again, or remove it"
                )
        answer = await call(request, "jobs.submit", job)
        return Done(url("/jobs/show", id=answer.id), "The job is submitted.")

    try:
        return await once(request, "jobs.submit", form, act)
    except RequestFailed as error:
        if error.code not in ("invalid_request", "not_found"):
            raise
        return await _submit_page(request, dict(form), for_people(str(error)))


@router.post("/do/jobs.signal")
async def signal(request: Request) -> Response:
    form = await read_form(request)
    job_id, name, text = form.get("id", ""), form.get("name", "").strip(), form.get("payload", "")

    async def act() -> Done:
        payload = _read_json(text, "the payload") if text.strip() else None
        await call(request, "jobs.signal", {"id": job_id, "name": name, "payload": payload})
        return Done(url("/jobs/show", id=job_id), f"The job has the signal “{name}”.")

    try:
        return await once(request, "jobs.signal", form, act)
    except RequestFailed as error:
        if error.code != "invalid_request":
            raise
        sent = {"id": job_id, "name": name, "payload": text}
        return page(request, "signal", 422, form=sent, problem=for_people(str(error)))


async def _submit_page(request: Request, form: dict[str, Any], problem: str = "") -> Response:
    tasks = (await call(request, "tasks.list")).tasks
    return page(request, "submit", 422 if problem else 200, form=form, tasks=tasks, problem=problem)


def _fields_like(job: JobStatus) -> dict[str, Any]:
    body = job.job or {}
    texts = {
        n: json.dumps(body[n], ensure_ascii=False, indent=2) for n in _JSON_FIELDS if body.get(n)
    }
    # A shard's queue is the inbox of one worker.
    queue = "" if job.queue.startswith(INBOX) else job.queue
    return {
        "like": job.id,
        "task": job.task or "",
        "queue": queue,
        "priority": job.priority,
        **texts,
    }


def _job(form: QueryParams) -> dict[str, Any]:
    given = {name: text for name, value in form.items() if (text := value.strip())}
    job: dict[str, Any] = {name: given[name] for name in ("task", "queue") if name in given}
    job |= {n: _read_json(given[n], n) for n in (*_JSON_FIELDS, "priority") if n in given}
    if "delay" in given:
        try:
            job["delay"] = read_duration(given["delay"])
        except ValueError as error:
            raise RequestFailed(f"the delay is invalid: {error}") from None
    return job | {"task_defaults": not job.keys() >= {"queue", "priority"}}


def _read_json(text: str, what: str) -> Any:
    try:
        return codec.decode(text)
    except (ValueError, RecursionError) as error:
        raise RequestFailed(f'{what} must be JSON, with text in "quotes": {error}') from None
