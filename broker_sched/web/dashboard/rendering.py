"""From a template to a response."""

from http import HTTPStatus
from typing import Any
from urllib.parse import quote, unquote

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from broker_sched.model.states import State
from broker_sched.web.bridge import bridge_of
from broker_sched.web.dashboard import formatting

REFRESH_HEADER = "x-refresh"
_NOTICE = "broker_sched_notice"

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
for _name in ("duration", "when", "exact", "took", "number", "counted", "data"):
    _templates.filters[_name] = getattr(formatting, _name)
_templates.globals.update(url=formatting.url, STATES=list(State))


def page(request: Request, name: str, code: int = 200, /, **values: Any) -> Response:
    notice = None if REFRESH_HEADER in request.headers else request.cookies.get(_NOTICE)
    query = request.scope["query_string"].decode("latin-1")
    text = _templates.get_template(f"{name}.html").render(
        path=request.scope["path"],
        here=quote(request.scope["path"]) + (query and f"?{query}"),
        namespace=bridge_of(request).settings.namespace,
        can_change=request.state.can_change,
        needs_token=request.state.needs_token,
        notice=notice and unquote(notice),
        **values,
    )
    response = HTMLResponse(text.encode(errors="replace"), code)
    if notice:
        response.delete_cookie(_NOTICE)
    return response


def error_page(request: Request, status: int, message: str) -> Response:
    return page(request, "error", status, heading=HTTPStatus(status).phrase, message=message)


def go_to(place: str, notice: str | None = None) -> Response:
    """The notice goes in a cookie, so that no link can forge one."""
    response = RedirectResponse(within_site(place), 303)
    if notice:
        response.set_cookie(_NOTICE, quote(notice, safe=""), max_age=30, httponly=True)
    return response


def within_site(place: str) -> str:
    is_ours = place.startswith("/") and place.isprintable() and place[1:2] not in ("/", "\\")
    return place if is_ours else "/"
