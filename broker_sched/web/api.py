"""Turns a request into an operation's parameters. The operation checks them, as on any way in."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from broker_sched.model import codec
from broker_sched.model.errors import InvalidJob, RequestFailed
from broker_sched.server.operations import LARGEST_REQUEST
from broker_sched.web.bridge import call
from broker_sched.web.routes import BASE, ROUTES, Route

_NOT_TEXT = ("limit", "wait", "window", "results")
_LOST_PLUS = re.compile(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$")
_FIELDS = codec.Reader(dict[str, msgspec.Raw], "request")

router = APIRouter()


def json_response(result: Any, status: int = 200) -> Response:
    return Response(codec.encode(result), status, media_type="application/json")


async def read_body(request: Request, reader: codec.Reader[Any]) -> Any:
    try:
        return reader.read((await request.body()).strip() or b"{}", LARGEST_REQUEST)
    except InvalidJob as error:
        raise RequestFailed(str(error)) from None


def _query(request: Request) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for name, text in request.query_params.multi_items():
        is_lack = name in ("task", "error_type") and request.url.path.endswith("/dead")
        if not (text or is_lack):  # As a form sends a field that was left blank.
            continue
        if name == "ids":
            params.setdefault(name, []).append(text)
        elif name in ("since", "until"):
            params[name] = _LOST_PLUS.sub(r"\1+\2", text.strip())
        else:
            params[name] = text.strip().lower() if name in ("state", "reason") else text
        if name in _NOT_TEXT:
            with contextlib.suppress(ValueError, RecursionError):
                params[name] = codec.decode(text.lower())
    return params


def _endpoint(route: Route) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        params: Any
        if not route.has_body:
            params = _query(request) | request.path_params
        elif request.query_params:  # Ignoring a `dry_run` there would do harm.
            raise RequestFailed("this route takes its parameters as a JSON body, not in the URL")
        elif request.path_params:
            fields = await read_body(request, _FIELDS)
            params = ({route.body_is: fields} if route.body_is else fields) | request.path_params
        else:
            params = await request.body()
        return json_response(await call(request, route.op, params), route.status)

    return answer


for _route in ROUTES:  # An id or a name may hold slashes.
    router.add_route(BASE + _route.path.replace("}", ":path}"), _endpoint(_route), [_route.method])
