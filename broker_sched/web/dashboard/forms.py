"""Turns what a form or a link sends into an operation's parameters."""

from typing import Any

from starlette.datastructures import QueryParams
from starlette.requests import Request

from broker_sched.model.errors import RequestFailed
from broker_sched.model.times import read_time_or_age
from broker_sched.protocol.requests import Filter

_FIELDS = ("state", *Filter.__struct_fields__)


async def read_form(request: Request) -> QueryParams:
    return QueryParams(await request.body())


def entered_filter(form: QueryParams) -> dict[str, Any]:
    """Returns a job filter as the user entered it, to be repeated in links and forms.

    Its `none` lists the fields that a job must lack.
    """
    given: dict[str, Any] = {name: form.get(name, "").strip() for name in _FIELDS}
    given["none"] = [name for name in form.getlist("none") if name in ("task", "error_type")]
    given["ids"] = [each for each in form.getlist("ids") if each]
    return {name: value for name, value in given.items() if value}


def job_filter(entered: dict[str, Any]) -> dict[str, Any]:
    """Turns an entered filter into the parameters of an operation on jobs."""
    params = {name: entered[name] for name in _FIELDS if name in entered}
    try:
        times = {n: read_time_or_age(entered[n], n) for n in ("since", "until") if n in entered}
    except ValueError as error:
        raise RequestFailed(str(error)) from None
    words = {name: entered[name].lower() for name in ("state", "reason") if name in entered}
    return params | times | words | dict.fromkeys(entered.get("none", ()), "")
