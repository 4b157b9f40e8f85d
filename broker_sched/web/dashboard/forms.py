"""Turns what a form or a link sends into an operation's parameters."""

import contextlib
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from starlette.datastructures import QueryParams
from starlette.requests import Request

from broker_sched.model.errors import RequestFailed
from broker_sched.model.labels import read_entries
from broker_sched.model.times import read_time_or_age
from broker_sched.protocol.requests import MOST_IDS, Filter

_FIELDS = ("state", *Filter.__struct_fields__)
_ONLY_FROM_LINKS = ("fair_key", "run_id", "step", "error_type")
"""Nobody types these, so a space at an end is part of the value."""


async def read_form(request: Request) -> QueryParams:
    return QueryParams(await request.body())


def query(request: Request, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := request.query_params.get(name))}


def chosen_window(request: Request, windows: dict[str, int]) -> int:
    """The seconds of the window that the address names, or else of the first."""
    by_text = {str(seconds): seconds for seconds in windows.values()}
    return by_text.get(request.query_params.get("window", ""), next(iter(windows.values())))


async def left_behind(request: Request, listed: Iterable[Any]) -> list[str]:
    """The ids of the rows that a refreshing page shows, and that its list no longer has."""
    shown = (await read_form(request)).getlist("row")
    return sorted(set(shown) - {each.id for each in listed})[:MOST_IDS]


def entered_filter(form: QueryParams) -> dict[str, Any]:
    """Returns a job filter as the user entered it, to be repeated in links and forms.

    Its `none` lists the fields that a job must lack.
    """
    given: dict[str, Any] = {name: form.get(name, "").strip() for name in _FIELDS}
    given |= {name: form.get(name, "") for name in _ONLY_FROM_LINKS}
    lacked = [name for name in ("task", "error_type") if name in form.getlist("none")]
    given["none"] = [name for name in lacked if not given[name]]
    given["ids"] = [each for each in form.getlist("ids") if each]
    return {name: value for name, value in given.items() if value}


def job_filter(entered: dict[str, Any]) -> dict[str, Any]:
    """Turns an entered filter into the parameters of an operation on jobs."""
    params = {name: entered[name] for name in _FIELDS if name in entered}
    try:
        times = {n: _read_time(entered[n], n) for n in ("since", "until") if n in entered}
        if "meta" in entered:
            params["meta"] = read_entries([entered["meta"]])
    except ValueError as error:
        raise RequestFailed(str(error)) from None
    words = {name: entered[name].lower() for name in ("state", "reason") if name in entered}
    return params | times | words | dict.fromkeys(entered.get("none", ()), "")


def _read_time(text: str, field: str) -> datetime:
    """The pages show times in UTC and their boxes say so, so one with no offset is in UTC."""
    with contextlib.suppress(ValueError):
        time = datetime.fromisoformat(text.upper().removesuffix("UTC").strip())
        text = time.replace(tzinfo=time.tzinfo or UTC).isoformat()
    return read_time_or_age(text, field)
