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
FIELD_PATH = re.compile(r" - at `\$\.?([^`]*)`")
_NAMED_FIELD = re.compile(r"(?:unknown|required) field ['`]([^'`]*)")
# Our own checks begin with the name of their field.
_FIELD_NAMES = "|".join({*Job.__struct_fields__, *Schedule.__struct_fields__})
_LEADING_FIELD = re.compile(rf"(?:is invalid|'): (?:an? |the |its |unknown )?({_FIELD_NAMES})\b")


# These two class names are released: they name schemas in the OpenAPI document.
class Cause(msgspec.Struct):
    code: str
    message: str
    field: str | None


class Refused(msgspec.Struct):
    error: Cause


def wants_json(request: Request) -> bool:
    path: str = request.scope["path"]
    return path.startswith("/api/") or path in ("/schedule", "/status", "/metrics", "/openapi.json")


def error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # No such route, or not with this method.
        status = error.status_code
        message = error.detail
        headers = error.headers
        code = "not_found" if status == 404 else "invalid_request"
    else:
        assert isinstance(error, RequestFailed)
        status = STATUSES.get(error.code, 500)
        message = str(error)
        headers = _HEADERS.get(status)
        code = error.code
    page = getattr(request.app.state, "error_page", None)
    if page is not None and not wants_json(request):
        response: Response = page(request, status, message)
        return response
    body = codec.encode(Refused(Cause(code, message, _field(message))))
    return Response(body, status, headers, "application/json")


def _field(message: str) -> str | None:
    """Finds in an error message the path of the invalid field, such as `jobs[2].task`."""
    path_match = FIELD_PATH.search(message)
    name_match = _NAMED_FIELD.search(message) or _LEADING_FIELD.search(message)
    path = path_match[1] if path_match else ""
    name = name_match[1] if name_match else ""
    if path.endswith(name):
        return path or None
    return f"{path}.{name}" if path else name
