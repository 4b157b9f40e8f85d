"""Makes the dashboard's responses: rendered templates and redirects."""

import secrets
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote, unquote

import jinja2
from fastapi import APIRouter, Depends
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from broker_sched.model.masking import mask_text
from broker_sched.model.outcome import clip
from broker_sched.model.states import State
from broker_sched.web.addresses import here, relative
from broker_sched.web.bridge import bridge_of
from broker_sched.web.dashboard import formatting
from broker_sched.web.errors import FIELD_PATH

Page = Callable[[Request], Awaitable[Response]]

_REFRESH_HEADER = "x-refresh"
_LONGEST_NOTICE = 300
"""A cookie takes 4,096 bytes, and a character up to twelve."""
_FILTERS = (
    *("amount", "counted", "data", "duration", "exact", "number"),
    *("period", "shortened", "took", "when"),
)
_HEADINGS = {
    403: "That is not allowed",
    404: "That is not here",
    409: "That cannot be done now",
    422: "That is not valid",
    503: "The server cannot answer now",
}

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update({name: getattr(formatting, name) for name in _FILTERS})
_templates.globals.update(STATES=list(State))


def live(router: APIRouter, path: str) -> Callable[[Page], Page]:
    """Adds a page that refreshes itself. A refresh is a POST, with the rows that the page shows."""
    return router.api_route(path, methods=["GET", "POST"], dependencies=[Depends(_note_live)])


async def _note_live(request: Request) -> None:
    request.state.is_live = True


def page(request: Request, name: str, code: int = 200, /, **values: Any) -> Response:
    cookie = _notice_cookie(request)
    notice = None if _REFRESH_HEADER in request.headers else request.cookies.get(cookie)
    text = _templates.get_template(f"{name}.html").render(
        path=request.scope["path"],
        here=here(request),
        url=lambda *args, **more: relative(request, formatting.url(*args, **more)),
        namespace=bridge_of(request).settings.namespace,
        trace_url=bridge_of(request).settings.trace_url,
        can_change=request.state.can_change,
        is_read_only=not (request.state.can_change or request.state.is_login_unchecked),
        needs_token=request.state.needs_token,
        is_live=getattr(request.state, "is_live", False) and not values.get("problem"),
        troubles=getattr(request.state, "troubles", []),
        ticket=secrets.token_hex(12),
        notice=notice and unquote(notice),
        **values,
    )
    response = HTMLResponse(text.encode(errors="replace"), code)
    if notice:
        response.delete_cookie(cookie)
    return response


def error_page(request: Request, status: int, message: str) -> Response:
    heading = _HEADINGS.get(status, "That has failed")
    return page(request, "error", status, heading=heading, error=for_people(message), code=status)


def for_people(message: str) -> str:
    """An operation's error as a sentence, with the field named in words."""
    text = mask_text(FIELD_PATH.sub(r" (in \1)", message))
    return text[:1].upper() + text[1:].rstrip(".") + "."


def redirect(request: Request, target: str, notice: str | None = None) -> Response:
    """Redirects to a page of ours. Its notice goes in a cookie, so that no link can forge one."""
    response = RedirectResponse(relative(request, target), 303)
    if notice:
        value = quote(clip(notice, _LONGEST_NOTICE), safe="")
        response.set_cookie(_notice_cookie(request), value, max_age=30, httponly=True)
    return response


def _notice_cookie(request: Request) -> str:
    return f"broker_sched_notice_{bridge_of(request).settings.namespace}"
