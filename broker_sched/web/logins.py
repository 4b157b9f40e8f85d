"""Tokens, and the logins that the dashboard gives for them."""

import asyncio
import hmac
import logging
import math
import secrets
import time
from collections.abc import Iterator
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from broker_sched.model.errors import RequestFailed
from broker_sched.server.operations import dashboard
from broker_sched.web.bridge import Bridge, address_of_client

log = logging.getLogger("broker_sched.server")

_LOGIN_SECONDS = 7 * 86400
_LOOK_UP_SECONDS = 2
_WARNING_PAUSE = 10


class _Token(NamedTuple):
    secret: bytes
    can_change: bool
    cookie: str
    """The name of its logins' cookie. Dashboards on one host share their cookies."""

    def signed(self, login: str) -> str:
        """A cookie's value does not hold the token, and a new token ends all logins."""
        return (
            f"{login}.{hmac.digest(self.secret, f'{self.cookie} {login}'.encode(), 'sha256').hex()}"
        )


class Logins:
    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._tokens: list[_Token] = []
        settings = bridge.settings
        for token, can_change in ((settings.api_token, True), (settings.api_read_token, False)):
            if token is not None:
                secret = token.get_secret_value().encode()
                suffix = hmac.digest(secret, settings.namespace.encode(), "sha256").hex()[:8]
                self._tokens.append(_Token(secret, can_change, f"broker_sched_login_{suffix}"))
        self.needs_token = bool(self._tokens)
        self._warned_at = -math.inf
        self._wrong_tokens = 0

    async def can_change(self, request: Request) -> bool | None:
        """Whether the request's token or login allows changes. None if it has neither."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (
            token := self._find(request, given.strip().encode("latin-1"))
        ):
            return token.can_change
        for token, login in self._logins_of(request):
            try:
                async with asyncio.timeout(_LOOK_UP_SECONDS):
                    if not await self._bridge.run(dashboard.is_spent, login):
                        return token.can_change
            except (RequestFailed, TimeoutError):
                request.state.is_login_unchecked = True
                return False  # It may have ended, but a page must be able to tell of the outage.
        return None

    def log_in(self, request: Request, response: Response, given: str) -> bool:
        """Sets the login's cookie if the token is valid, and returns whether it was."""
        if (token := self._find(request, given.strip().encode())) is None:
            return False
        for other in self._tokens:
            if other.cookie != token.cookie:
                response.delete_cookie(other.cookie)
        response.set_cookie(
            token.cookie,
            token.signed(f"{int(time.time()) + _LOGIN_SECONDS}-{secrets.token_hex(12)}"),
            max_age=_LOGIN_SECONDS,
            httponly=True,
            secure="https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto")),
        )
        return True

    async def log_out(self, request: Request, response: Response) -> None:
        """Ends the login on every server, also for whoever has a copy of its cookie."""
        for token, login in self._logins_of(request):
            await self._bridge.run(dashboard.spend_ticket, login, _LOGIN_SECONDS)
            response.delete_cookie(token.cookie)

    def _logins_of(self, request: Request) -> Iterator[tuple[_Token, str]]:
        for token in self._tokens:
            cookie = request.cookies.get(token.cookie, "")
            login = cookie.partition(".")[0]
            is_signed = hmac.compare_digest(cookie.encode(), token.signed(login).encode())
            if is_signed and int(login.partition("-")[0]) > time.time():
                yield token, login

    def _find(self, request: Request, given: bytes) -> _Token | None:
        for token in self._tokens:
            if hmac.compare_digest(given, token.secret):
                return token
        self._wrong_tokens += 1
        if time.monotonic() > self._warned_at + _WARNING_PAUSE:  # Guesses must not fill the log.
            self._warned_at = time.monotonic()
            who = address_of_client(request)
            log.warning("a wrong token came from %s; so far: %d", who, self._wrong_tokens)
        return None
