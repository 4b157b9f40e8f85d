"""Errors over HTTP: JSON for programs, a page for people."""

import re

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from broker_sched.model import codec
from broker_sched.model.errors import RequestFailed
from broker_sched.model.job import Job
from broker_sched.model.schedule import Schedule

STATUSES = {
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "conflict": 409,
    "too_large": 413,
    "invalid_request": 422,
    "unavailable": 503,
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
_PLACE = re.compile(r" - at `\$\.?([^`]*)`")
_NAMED = re.compile(r"(?:unknown|required) field ['`]([^'`]*)")
# Our own checks begin with the name of their field.
_FIELDS = "|".join({*Job.__struct_fields__, *Schedule.__struct_fields__})
_LEADING = re.compile(rf"(?:is invalid|'): (?:an? |the |its |unknown )?({_FIELDS})\b")


class Cause(msgspec.Struct):
    code: str
    message: str
    field: str | None


class Refused(msgspec.Struct):
    error: Cause


def is_for_programs(request: Request) -> bool:
    path: str = request.scope["path"]
    return path.startswith("/api/") or path in ("/schedule", "/status", "/metrics", "/openapi.json")


def refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # No such route, or not with this method.
        status, message, headers = error.status_code, error.detail, error.headers
        code = "not_found" if status == 404 else "invalid_request"
    else:
        assert isinstance(error, RequestFailed)
        status, message, code = STATUSES.get(error.code, 500), str(error), error.code
        headers = _HEADERS.get(status)
    page = getattr(request.app.state, "error_page", None)
    if page is not None and not is_for_programs(request):
        response: Response = page(request, status, message)
        return response
    body = codec.encode(Refused(Cause(code, message, _field(message))))
    return Response(body, status, headers, "application/json")


def _field(message: str) -> str | None:
    """Its path, such as `jobs[2].task`."""
    place, named = _PLACE.search(message), _NAMED.search(message) or _LEADING.search(message)
    path = [found[1] for found in (place, named) if found and found[1]]
    return ".".join(path[:1] if path and path[0].endswith(path[-1]) else path) or None
