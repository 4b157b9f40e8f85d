"""Turns an HTTP request into an operation's parameters, which the operation itself validates."""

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

_JSON_PARAMS = ("limit", "wait", "window", "results", "repairs")
# In a URL, the unescaped "+" of a time's offset arrives as a space.
_SPACE_BEFORE_OFFSET = re.compile(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$")
_FIELDS = codec.Reader(dict[str, msgspec.Raw], "request")

router = APIRouter()


def json_response(result: Any, status: int = 200) -> Response:
    return Response(codec.encode(result), status, media_type="application/json")


async def read_body(request: Request, reader: codec.Reader[Any]) -> Any:
    try:
        return reader.read((await request.body()).strip() or b"{}", LARGEST_REQUEST)
    except InvalidJob as error:
        raise RequestFailed(str(error)) from None


def _query_params(request: Request) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for name, text in request.query_params.multi_items():
        # A form sends a blank field as an empty value, which is ignored. But among dead letters,
        # an empty task or error type selects those that have none.
        may_be_empty = name in ("task", "error_type") and request.url.path.endswith("/dead")
        if not text and not may_be_empty:
            continue
        if name.startswith("meta[") and name.endswith("]"):
            params.setdefault("meta", {})[name[5:-1]] = text
        elif name == "meta":
            raise RequestFailed("in a URL, a filter on meta is like meta[tenant]=17")
        elif name == "ids":
            params.setdefault(name, []).append(text)
        elif name in ("since", "until"):
            params[name] = _SPACE_BEFORE_OFFSET.sub(r"\1+\2", text.strip())
        elif name in ("state", "reason"):
            params[name] = text.strip().lower()
        else:
            params[name] = text
        if name in _JSON_PARAMS:
            with contextlib.suppress(ValueError, RecursionError):
                params[name] = codec.decode(text.lower())
    return params


def _endpoint(route: Route) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        params: Any
        if not route.has_body:
            params = _query_params(request) | request.path_params
        elif request.query_params:  # A `dry_run` in the URL must not be ignored silently.
            raise RequestFailed("this route takes its parameters as a JSON body, not in the URL")
        elif request.path_params:
            fields = await read_body(request, _FIELDS)
            params = (
                {route.body_param: fields} if route.body_param else fields
            ) | request.path_params
        else:
            params = await request.body()
        return json_response(await call(request, route.op, params), route.status)

    return answer


for _route in ROUTES:  # An id or a name may hold slashes.
    router.add_route(BASE + _route.path.replace("}", ":path}"), _endpoint(_route), [_route.method])
