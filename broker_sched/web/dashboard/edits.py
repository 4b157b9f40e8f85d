"""The forms that edit a schedule or a limit.

A form holds the values that it was opened with. Only the fields that differ from those are saved,
and not if somebody else has changed the same field meanwhile.
"""

from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.datastructures import QueryParams

from broker_sched.model.errors import JobNotFound, RequestFailed
from broker_sched.model.schedule import TIMINGS, ScheduleStatus, upcoming
from broker_sched.model.times import read_duration
from broker_sched.protocol.fleet import LimitStatus
from broker_sched.web.bridge import call
from broker_sched.web.dashboard.formatting import period, url
from broker_sched.web.dashboard.forms import query, read_form
from broker_sched.web.dashboard.job_pages import jobs_by_id
from broker_sched.web.dashboard.once import Done, once
from broker_sched.web.dashboard.rendering import for_people, live, page

Fields = dict[str, str]

_TIMING_INPUTS = ("kind", "timing", "timezone")
_UNCHANGED = "Nothing was changed."

router = APIRouter()


def edited(form: QueryParams, now: Fields, together: tuple[str, ...] = ()) -> Fields:
    """The fields that the user has changed. Those in `together` count as one."""
    given = {name: form.get(name, "").strip() for name in now}
    names = {name for name in now if given[name] != form.get(f"was_{name}", "")}
    names |= set(together) if names.intersection(together) else set()
    if clashes := [
        n for n in now if n in names and now[n] not in (form.get(f"was_{n}", ""), given[n])
    ]:
        raise RequestFailed(
            f"since you opened this form, somebody has set {clashes[0]} to “{now[clashes[0]]}”. "
            "Nothing was saved. Save again to replace that",
            "conflict",
        )
    return {name: given[name] for name in now if name in names}


def _form_values(now: Fields, form: QueryParams | None, error: Exception | None) -> dict[str, Any]:
    """What a page needs for its form. A refused form keeps what the user has changed."""
    sent = {name: form.get(name, "") for name in now} if form else {}
    changed = {n: value for n, value in sent.items() if form and value != form.get(f"was_{n}", "")}
    return {"was": now, "form": now | changed, "problem": error and for_people(str(error))}


def _raise_unless_about_form(error: RequestFailed) -> None:
    if error.code not in ("invalid_request", "conflict"):
        raise error


# Schedules


@live(router, "/schedules/show")
async def schedule(request: Request) -> Response:
    return await _schedule_page(request, query(request, "name"))


@router.post("/do/schedules.edit")
async def edit_schedule(request: Request) -> Response:
    form = await read_form(request)
    which = {"name": form.get("name", "")}

    async def act() -> Done:
        now = _schedule_fields(await call(request, "schedules.get", which))
        if changes := _schedule_changes(edited(form, now, _TIMING_INPUTS)):
            await call(request, "schedules.edit", which | {"changes": changes})
        notice = f"Schedule “{which['name']}” is saved." if changes else _UNCHANGED
        return Done(url("/schedules/show", which), notice)

    try:
        return await once(request, "schedules.edit", form, act)
    except RequestFailed as error:
        _raise_unless_about_form(error)
        return await _schedule_page(request, which, form, error)


def _schedule_fields(schedule: ScheduleStatus) -> Fields:
    spec = schedule.schedule
    kind = next(kind for kind in TIMINGS if kind in spec)
    return {
        "kind": kind,
        "timing": spec[kind].strip() if kind == "cron" else period(spec[kind]),
        "timezone": spec.get("timezone", "UTC"),
        "misfire": spec["misfire"],
        "overlap": spec["overlap"],
    }


def _schedule_changes(fields: Fields) -> dict[str, Any]:
    changes: dict[str, Any] = {name: fields[name] for name in fields.keys() - _TIMING_INPUTS}
    if fields.get("kind") == "cron":
        changes |= {"cron": fields["timing"], "timezone": fields["timezone"] or "UTC"}
    elif "kind" in fields:
        try:
            changes[fields["kind"]] = read_duration(fields["timing"])
        except ValueError as error:
            raise RequestFailed(str(error)) from None
    return changes


async def _schedule_page(
    request: Request,
    which: dict[str, Any],
    form: QueryParams | None = None,
    error: Exception | None = None,
) -> Response:
    found = await call(request, "schedules.get", which)
    has_runs = "workflow" in found.schedule or found.schedule.get("broadcast")
    latest = {"schedule": found.name, "limit": 10}
    return page(
        request,
        "schedule",
        422 if error else 200,
        schedule=found,
        has_runs=has_runs,
        ticks=await call(request, "runs.list" if has_runs else "jobs.list", latest),
        upcoming=upcoming(found, 5),
        **_form_values(_schedule_fields(found), form, error),
    )


# Limits


@live(router, "/limits/show")
async def limit(request: Request) -> Response:
    return await _limit_page(request, request.query_params.get("name", ""))


@router.post("/do/limits.set")
async def set_limit(request: Request) -> Response:
    form = await read_form(request)
    name = form.get("name", "")

    async def act() -> Done:
        changes: dict[str, Any] = {**edited(form, _limit_fields(await _find_limit(request, name)))}
        if "" in changes.values():
            raise RequestFailed("a value cannot be removed; Reset brings the code's back")
        if (text := changes.get("concurrency", "")).isdecimal() and len(text) < 10:
            changes["concurrency"] = int(text)
        if changes:
            await call(request, "limits.set", {"name": name, **changes})
        notice = f"Limit “{name}” is changed." if changes else _UNCHANGED
        return Done(url("/limits/show", name=name), notice)

    try:
        return await once(request, "limits.set", form, act)
    except RequestFailed as error:
        _raise_unless_about_form(error)
        return await _limit_page(request, name, form, error)


def _limit_fields(limit: LimitStatus) -> Fields:
    return {"concurrency": str(limit.concurrency or ""), "rate": limit.rate or ""}


async def _find_limit(request: Request, name: str) -> LimitStatus:
    limits: list[LimitStatus] = (await call(request, "limits.list")).limits
    if found := next((each for each in limits if each.name == name), None):
        return found
    raise JobNotFound(f"no worker, server or job has the limit {name!r}")


async def _limit_page(
    request: Request, name: str, form: QueryParams | None = None, error: Exception | None = None
) -> Response:
    found = await _find_limit(request, name)
    holders = await jobs_by_id(request, found.holders)
    values = _form_values(_limit_fields(found), form, error)
    return page(request, "limit", 422 if error else 200, limit=found, holders=holders, **values)
