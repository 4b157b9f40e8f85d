"""Who may do what over HTTP: tokens, the login cookie, and cross-site request checks."""

import hmac
import time
from urllib.parse import quote, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from broker_sched.model.errors import RequestFailed
from broker_sched.settings import PREFIX, Settings
from broker_sched.web.errors import error_response, wants_json
from broker_sched.web.health import PROBES
from broker_sched.web.listener import is_loopback

LOGIN_SECONDS = 7 * 86400

_COOKIE = "broker_sched_login"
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

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._tokens = _tokens(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _SECURITY_HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        answer = self._check(Request(scope)) or self._app
        await answer(scope, receive, send_with_headers)

    def _check(self, request: Request) -> Response | None:
        """Returns the response that refuses the request, or None to let it through."""
        path = request.scope["path"]
        can_change = self._can_change(request) if self._tokens else True
        request.state.can_change = bool(can_change)
        request.state.needs_token = bool(self._tokens)
        if path in PROBES:
            return None
        # Against DNS rebinding, where another site points its name at loopback. With tokens the
        # check is not needed, since that site has neither a token nor our cookie.
        if not self._tokens and not _is_loopback_name(request.headers.get("host", "")):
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

    def _can_change(self, request: Request) -> bool | None:
        """Returns whether the request's token or cookie allows changes; None if it has neither."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        bearer = given.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        cookie = request.cookies.get(_COOKIE, "")
        for token, can_change in self._tokens.items():
            if hmac.compare_digest(bearer, token) or _is_valid_cookie(cookie, token):
                return can_change
        return None


def log_in(request: Request, response: Response, token: str) -> bool:
    """Sets the login cookie if the token is valid, and returns whether it was.

    The cookie is signed with the token and does not hold it, so a new token ends all logins.
    """
    given = token.strip().encode()
    tokens = _tokens(request.app.state.bridge.settings)
    if not any(hmac.compare_digest(given, known) for known in tokens):
        return False
    response.set_cookie(
        _COOKIE,
        _cookie_value(given, str(int(time.time()) + LOGIN_SECONDS)),
        max_age=LOGIN_SECONDS,
        httponly=True,
        secure="https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto")),
    )
    return True


def log_out(response: Response) -> None:
    response.delete_cookie(_COOKIE)


def _redirect_to_login(request: Request) -> Response:
    return_to = b"/"
    if request.method == "GET":
        return_to = quote(request.scope["path"]).encode()
        if query := request.scope["query_string"]:
            return_to += b"?" + query
    return RedirectResponse(f"/login?next={quote(return_to, safe='')}", 303)


def _tokens(settings: Settings) -> dict[bytes, bool]:
    """Returns the configured tokens, each with whether it allows changes."""
    given = (settings.api_read_token, False), (settings.api_token, True)
    return {token.get_secret_value().encode(): can_change for token, can_change in given if token}


def _cookie_value(token: bytes, until: str) -> str:
    return f"{until}.{hmac.digest(token, until.encode(), 'sha256').hex()}"


def _is_valid_cookie(cookie: str, token: bytes) -> bool:
    until = cookie.partition(".")[0]
    is_signed = hmac.compare_digest(cookie.encode(), _cookie_value(token, until).encode())
    return is_signed and int(until) > time.time()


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
