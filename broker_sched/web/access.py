"""Who may do what over HTTP: tokens, logins, and cross-site request checks."""

from urllib.parse import quote, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from broker_sched.model.errors import RequestFailed
from broker_sched.settings import PREFIX
from broker_sched.web.addresses import here, relative
from broker_sched.web.errors import error_response, wants_json
from broker_sched.web.health import PROBES
from broker_sched.web.listener import is_loopback
from broker_sched.web.logins import Logins

_SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


class AccessControl:
    """Middleware that refuses a request, or sets `request.state.can_change` and `needs_token`."""

    def __init__(self, app: ASGIApp, logins: Logins) -> None:
        self._app = app
        self._logins = logins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _SECURITY_HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        answer = await self._check(Request(scope)) or self._app
        await answer(scope, receive, send_with_headers)

    async def _check(self, request: Request) -> Response | None:
        """Returns the response that refuses the request, or None to let it through."""
        path = request.scope["path"]
        needs_token = self._logins.needs_token
        request.state.is_login_unchecked = False
        can_change = not needs_token or await self._logins.can_change(request)
        request.state.can_change = bool(can_change)
        request.state.needs_token = needs_token
        if path in PROBES:
            return None
        # Against DNS rebinding, where another site points its name at loopback. With tokens the
        # check is not needed, since that site has neither a token nor our cookie.
        if not needs_token and not _is_loopback_name(request.headers.get("host", "")):
            cause = f"without {PREFIX}API_TOKEN the server answers only as localhost or 127.0.0.1"
            return error_response(request, RequestFailed(cause, "forbidden"))
        if request.method not in ("GET", "HEAD") and _is_from_another_site(request):
            cause = "a page on another site may not act on this server"
            return error_response(request, RequestFailed(cause, "forbidden"))
        if can_change is not None or path == "/login" or path.startswith("/static/"):
            return None
        if wants_json(request):
            cause = "send a valid token, as `Authorization: Bearer TOKEN`"
            return error_response(request, RequestFailed(cause, "unauthorized"))
        return _redirect_to_login(request)


def _redirect_to_login(request: Request) -> Response:
    return_to = here(request) if request.method == "GET" else "/"
    return RedirectResponse(relative(request, f"/login?next={quote(return_to, safe='')}"), 303)


def _is_loopback_name(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


def _is_from_another_site(request: Request) -> bool:
    # `Sec-Fetch-Site` is preferred, since a proxy in between may change `Host`.
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    host = request.headers.get("host", "")
    return origin is not None and origin.partition("://")[2].lower() != host.lower()
