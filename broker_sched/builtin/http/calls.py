"""Makes the call of an HTTP job, and keeps its secrets out of whatever comes of it."""

import base64
import contextlib
import email.utils
import functools
import http.cookiejar
import logging
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

import httpx
import msgspec

from broker_sched import BrokerSchedError, GiveUp, RetryLater, current_job
from broker_sched.builtin.http.span import client_span
from broker_sched.hooks import mask

LARGEST_BODY = 64 * 1024
LONGEST_RETRY_AFTER = 104_857.5
"""About 29 hours. Another site must not be able to hold a job back for years."""

_MASK = "***"
_SHORTEST_SECRET = 6
_PORTS = {"http": 80, "https": 443}
_ALLOW_ENTRY = re.compile(r"(?:(https?)://)?(?:\[(.+)\]|([^:/]+|[0-9a-f:]+))(?::(\d+))?/?")


@functools.cache
def silence_httpx_in(task: str) -> None:
    """Drops what httpx logs during a job of this task, since it logs each URL whole."""

    def is_outside_task(_: logging.LogRecord) -> bool:
        try:
            return current_job().task != task
        except BrokerSchedError:
            return True

    logging.getLogger("httpx").addFilter(is_outside_task)


class HttpError(Exception):
    """A call that is worth another try."""


class Caller:
    """Makes the calls of one worker, over a pool of connections."""

    def __init__(self, allowed: Sequence[str]) -> None:
        self._allowed = allowed
        # One job's cookies are not for the next.
        no_cookies = http.cookiejar.CookieJar(
            http.cookiejar.DefaultCookiePolicy(allowed_domains=[])
        )
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=100)
        # The job's timeout covers the whole call.
        self._client = httpx.AsyncClient(cookies=no_cookies, limits=limits, timeout=None)

    async def aclose(self) -> None:
        await self._client.aclose()

    async def call(
        self,
        job_id: str,
        url: str,
        *,
        method: str | None = None,
        headers: Mapping[str, str | int] | None = None,
        bearer_token: str | None = None,
        payload: Any = None,
    ) -> dict[str, Any]:
        target = self._checked(url)
        sent = httpx.Headers(
            {"Idempotency-Key": quote(job_id, safe="/@:+"), "User-Agent": "broker-sched"}
        )
        if payload is not None:
            sent["Content-Type"] = "application/json"
        sent.update({name: str(value) for name, value in (headers or {}).items()})
        if bearer_token:
            sent["Authorization"] = f"Bearer {bearer_token}"
        elif target.userinfo:
            login = base64.b64encode(f"{target.username}:{target.password}".encode())
            sent.setdefault("Authorization", f"Basic {login.decode()}")
        request = self._client.build_request(
            method or ("GET" if payload is None else "POST"),
            target.copy_with(userinfo=b""),
            headers=sent,
            content=None if payload is None else msgspec.json.encode(payload),
        )
        secrets = _secrets(target, sent)
        try:
            return await self._exchange(request, secrets)
        except httpx.HTTPError as error:
            cause = _hide(f"{type(error).__name__}: {error}", secrets)
            kind = GiveUp if isinstance(error, httpx.LocalProtocolError) else HttpError
            raise kind(f"the call to {target.host} failed: {cause}") from None

    async def _exchange(self, request: httpx.Request, secrets: list[str]) -> dict[str, Any]:
        with client_span(request, _port_of(request.url)) as record_status:
            response = await self._send(request)
            record_status(response.status_code)
            # A secret that is echoed across the cut must still be found whole.
            read = await _read(response, LARGEST_BODY + max(map(len, secrets), default=0))
            text = _hide(_as_text(read, response), secrets)
        _raise_unless_done(response, text)
        is_cut = len(read) > LARGEST_BODY
        return {"status": response.status_code, "body": text[:LARGEST_BODY], "truncated": is_cut}

    async def _send(self, request: httpx.Request) -> httpx.Response:
        """Sends the request, and closes its connection if it is cancelled before it is sent.

        httpcore does that only once it has begun to write.
        """
        unused = []

        async def follow(event: str, details: dict[str, Any]) -> None:
            if event == "connection.connect_tcp.complete":
                unused.append(details["return_value"])
            elif event == "http11.send_request_headers.started":
                unused.clear()

        request.extensions["trace"] = follow
        try:
            return await self._client.send(request, stream=True)
        finally:
            for stream in unused:
                await stream.aclose()

    def _checked(self, text: str) -> httpx.URL:
        try:
            url = httpx.URL(text.strip())
            is_valid = url.scheme in _PORTS and bool(url.host) and (url.port or 0) < 65536
        except (httpx.InvalidURL, ValueError):
            is_valid = False
        if not is_valid:
            raise GiveUp("the url is not like https://HOST/PATH")
        if not any(_allows(entry.lower(), url) for entry in self._allowed):
            raise GiveUp(
                f"this worker may not call {url.netloc.decode()}: "
                "add it to BROKER_SCHED_HTTP_ALLOW_HOSTS, then replay the job"
            )
        return url


def _port_of(url: httpx.URL) -> int:
    return url.port or _PORTS[url.scheme]


def _allows(entry: str, url: httpx.URL) -> bool:
    """Whether one entry of the list of allowed hosts covers the URL."""
    if not (match := _ALLOW_ENTRY.fullmatch(entry)):
        return False
    scheme, bracketed_host, plain_host, port = match.groups()
    if scheme and scheme != url.scheme:
        return False
    if port and int(port) != _port_of(url):
        return False
    wanted = bracketed_host or plain_host
    return wanted == "*" or any(
        host.endswith(wanted[1:]) if wanted.startswith("*.") else host == wanted
        for host in (url.host.rstrip("."), url.raw_host.decode().rstrip("."))
    )


async def _read(response: httpx.Response, most: int) -> bytes:
    body = bytearray()
    async with contextlib.aclosing(response):
        async for chunk in response.aiter_bytes():
            body += chunk[: most + 1]
            if len(body) > most:
                break
    return bytes(body[: most + 1])


def _raise_unless_done(response: httpx.Response, body: str) -> None:
    status = response.status_code
    if response.is_success:
        return
    answer = (
        f"{response.url.host} answered {status} {httpx.codes.get_reason_phrase(status)}".strip()
    )
    if response.is_redirect:
        raise GiveUp(f"{answer}, and redirects are not followed")
    answer += f": {body[:500]}" if body else ""
    if status not in (408, 429) and status < 500:
        raise GiveUp(answer)
    if (after := _retry_after(response.headers.get("Retry-After", ""))) is not None:
        raise RetryLater(min(after, LONGEST_RETRY_AFTER), answer)
    raise HttpError(answer)


def _retry_after(header: str) -> float | None:
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", header.strip()):
        return float(header)
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(header):
            return email.utils.mktime_tz(date) - time.time()
    return None


def _as_text(body: bytes, response: httpx.Response) -> str:
    try:
        return body.decode(response.encoding or "utf-8", "replace")
    except (LookupError, UnicodeError):  # The call is made, and must not be repeated for this.
        return body.decode(errors="replace")


def _secrets(url: httpx.URL, headers: httpx.Headers) -> list[str]:
    """Returns each secret of a request in the spellings that a site may echo, longest first."""
    values = [url.password]
    for name, value in (*headers.items(), *url.params.multi_items()):
        if _is_secret(name):
            without_scheme = value.partition(" ")[2]  # Such as Bearer.
            values += [value, without_scheme]
        if name == "cookie":
            values += [cookie.partition("=")[2] for cookie in value.split(";")]
    # A shorter one would be found where it is not meant, such as in a number.
    secrets = {value for value in values if len(value) >= _SHORTEST_SECRET}
    secrets |= {quote(secret, safe="") for secret in secrets}
    secrets |= {_as_in_json(secret) for secret in secrets}
    return sorted(secrets, key=len, reverse=True)


def _is_secret(name: str) -> bool:
    """Whether a status would mask a value of this name."""
    return mask({name: None})[name] is not None


def _as_in_json(text: str) -> str:
    return msgspec.json.encode(text)[1:-1].decode().replace("/", "\\/")


def _hide(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, _MASK)
    return text
