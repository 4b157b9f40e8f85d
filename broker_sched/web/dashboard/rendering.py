"""Makes the dashboard's responses: rendered templates and redirects."""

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
_BANNER_COOKIE = "broker_sched_notice"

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
    banner = None if REFRESH_HEADER in request.headers else request.cookies.get(_BANNER_COOKIE)
    query = request.scope["query_string"].decode("latin-1")
    text = _templates.get_template(f"{name}.html").render(
        path=request.scope["path"],
        here=quote(request.scope["path"]) + (query and f"?{query}"),
        namespace=bridge_of(request).settings.namespace,
        can_change=request.state.can_change,
        needs_token=request.state.needs_token,
        banner=banner and unquote(banner),
        **values,
    )
    response = HTMLResponse(text.encode(errors="replace"), code)
    if banner:
        response.delete_cookie(_BANNER_COOKIE)
    return response


def error_page(request: Request, status: int, message: str) -> Response:
    return page(request, "error", status, heading=HTTPStatus(status).phrase, message=message)


def redirect(target: str, banner: str | None = None) -> Response:
    """Redirects to a page of ours. Its banner goes in a cookie, so that no link can forge one."""
    response = RedirectResponse(within_site(target), 303)
    if banner:
        response.set_cookie(_BANNER_COOKIE, quote(banner, safe=""), max_age=30, httponly=True)
    return response


def within_site(target: str) -> str:
    """Returns the target if it is a path on this site, and "/" otherwise."""
    is_ours = target.startswith("/") and target.isprintable() and target[1:2] not in ("/", "\\")
    return target if is_ours else "/"
