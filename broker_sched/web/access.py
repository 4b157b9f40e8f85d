"""Who may do what over HTTP: tokens, the login cookie, and no acting from another site."""

import hmac
import time
from urllib.parse import quote, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from broker_sched.model.errors import RequestFailed
from broker_sched.settings import PREFIX, Settings
from broker_sched.web.errors import is_for_programs, refusal
from broker_sched.web.health import PROBES
from broker_sched.web.listener import is_loopback

LOGIN_SECONDS = 7 * 86400

_COOKIE = "broker_sched_login"
_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


class Guard:
    """Sets `request.state.can_change` and `needs_token`, or refuses the request."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._tokens = _tokens(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        answer = self._check(Request(scope)) or self._app
        await answer(scope, receive, send_with_headers)

    def _check(self, request: Request) -> Response | None:
        path = request.scope["path"]
        can_change = self._can_change(request) if self._tokens else True
        request.state.can_change, request.state.needs_token = bool(can_change), bool(self._tokens)
        if path in PROBES:
            return None
        # A site can point its own name at loopback. It gets no token or cookie that way.
        if not self._tokens and not _is_loopback_name(request.headers.get("host", "")):
            cause = f"without {PREFIX}API_TOKEN the server answers only as localhost or 127.0.0.1"
            return refusal(request, RequestFailed(cause, "forbidden"))
        if request.method not in ("GET", "HEAD") and _is_from_another_site(request):
            cause = "a page on another site may not act on this server"
            return refusal(request, RequestFailed(cause, "forbidden"))
        if can_change is not None or path == "/login" or path.startswith("/static/"):
            return None
        if is_for_programs(request):
            cause = "send a valid token, as `Authorization: Bearer TOKEN`"
            return refusal(request, RequestFailed(cause, "unauthorized"))
        query = request.scope["query_string"]
        here = quote(path).encode() + (query and b"?" + query) if request.method == "GET" else b"/"
        return RedirectResponse(f"/login?next={quote(here, safe='')}", 303)

    def _can_change(self, request: Request) -> bool | None:
        """None for a stranger."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        bearer = given.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        cookie = request.cookies.get(_COOKIE, "")
        until = cookie.partition(".")[0]
        for token, can_change in self._tokens.items():
            if hmac.compare_digest(bearer, token) or (
                hmac.compare_digest(cookie.encode(), _signed(token, until).encode())
                and int(until) > time.time()
            ):
                return can_change
        return None


def log_in(request: Request, response: Response, token: str) -> bool:
    """The cookie is signed with the token and does not hold it, so a new token ends all logins."""
    given = token.strip().encode()
    if not any(hmac.compare_digest(given, t) for t in _tokens(request.app.state.bridge.settings)):
        return False
    response.set_cookie(
        _COOKIE,
        _signed(given, str(int(time.time()) + LOGIN_SECONDS)),
        max_age=LOGIN_SECONDS,
        httponly=True,
        secure="https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto")),
    )
    return True


def log_out(response: Response) -> None:
    response.delete_cookie(_COOKIE)


def _tokens(settings: Settings) -> dict[bytes, bool]:
    given = (settings.api_read_token, False), (settings.api_token, True)
    return {token.get_secret_value().encode(): can_change for token, can_change in given if token}


def _signed(token: bytes, until: str) -> str:
    return f"{until}.{hmac.digest(token, until.encode(), 'sha256').hex()}"


def _is_loopback_name(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


def _is_from_another_site(request: Request) -> bool:
    """A browser's own word comes first, since a proxy in between may change `Host`."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin, host = request.headers.get("origin"), request.headers.get("host", "")
    return origin is not None and origin.partition("://")[2].lower() != host.lower()
