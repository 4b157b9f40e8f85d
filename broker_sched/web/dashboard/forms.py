"""What a form or a link sends, as an operation's parameters."""

from typing import Any

from starlette.datastructures import QueryParams
from starlette.requests import Request

from broker_sched.model.errors import RequestFailed
from broker_sched.model.times import read_time_or_age
from broker_sched.protocol.requests import Filter

_FIELDS = ("state", *Filter.__struct_fields__)


async def read_form(request: Request) -> QueryParams:
    return QueryParams(await request.body())


def typed_filter(form: QueryParams) -> dict[str, Any]:
    """As it was typed, for links and forms. `none` lists fields that the job must lack."""
    given: dict[str, Any] = {name: form.get(name, "").strip() for name in _FIELDS}
    given["none"] = [name for name in form.getlist("none") if name in ("task", "error_type")]
    given["ids"] = [each for each in form.getlist("ids") if each]
    return {name: value for name, value in given.items() if value}


def job_filter(typed: dict[str, Any]) -> dict[str, Any]:
    params = {name: typed[name] for name in _FIELDS if name in typed}
    try:
        times = {n: read_time_or_age(typed[n], n) for n in ("since", "until") if n in typed}
    except ValueError as error:
        raise RequestFailed(str(error)) from None
    words = {name: typed[name].lower() for name in ("state", "reason") if name in typed}
    return params | times | words | dict.fromkeys(typed.get("none", ()), "")
