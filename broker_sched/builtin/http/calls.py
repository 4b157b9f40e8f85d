"""Makes the call of an HTTP job, and keeps its secrets out of whatever comes of it."""

import base64
import contextlib
import email.utils
import http.cookiejar
import logging
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

import httpx

from broker_sched.builtin import tracing
from broker_sched.builtin.http.plugin import TASK
from broker_sched.model import codec
from broker_sched.model.masking import MASK, is_secret
from broker_sched.model.retry import LONGEST_DELAY, GiveUp, RetryLater
from broker_sched.tasks.context import CURRENT

LARGEST_BODY = 64 * 1024

_SHORTEST_SECRET = 6
_PORTS = {"http": 80, "https": 443}
_ENTRY = re.compile(r"(?:(https?)://)?(?:\[(.+)\]|([^:/]+|[0-9a-f:]+))(?::(\d+))?/?")

# httpx logs each URL whole.
logging.getLogger("httpx").addFilter(lambda _: getattr(CURRENT.get(None), "task", "") != TASK)


class HttpError(Exception):
    """A call that is worth another try."""


class Caller:
    def __init__(self, allowed: Sequence[str]) -> None:
        self._allowed = allowed
        # One job's cookies are not for the next.
        no_cookies = http.cookiejar.CookieJar(
            http.cookiejar.DefaultCookiePolicy(allowed_domains=[])
        )
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=100)
        # The job's timeout covers the whole call.
        self._client = httpx.AsyncClient(cookies=no_cookies, limits=limits, timeout=None)

    async def close(self) -> None:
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
            content=None if payload is None else codec.encode(payload),
        )
        secrets = _secrets(target, sent)
        try:
            return await self._exchange(request, secrets)
        except httpx.HTTPError as error:
            cause = _hide(f"{type(error).__name__}: {error}", secrets)
            kind = GiveUp if isinstance(error, httpx.LocalProtocolError) else HttpError
            raise kind(f"the call to {target.host} failed: {cause}") from None

    async def _exchange(self, request: httpx.Request, secrets: list[str]) -> dict[str, Any]:
        url = request.url
        with contextlib.ExitStack() as stack:
            span = None
            if spans := tracing.spans():
                bare = url.copy_with(query=None, fragment=None)
                address = url.host, url.port or _PORTS[url.scheme], str(bare)
                span = stack.enter_context(spans.http_call(request.method, *address))
                request.headers.update(spans.headers())
            response = await self._client.send(request, stream=True)
            if spans and span:
                spans.http_answer(span, response.status_code)
            # A secret that is echoed across the cut must still be found whole.
            read = await _read(response, LARGEST_BODY + max(map(len, secrets), default=0))
            text = _hide(_as_text(read, response), secrets)
        _raise_unless_done(response, text)
        is_cut = len(read) > LARGEST_BODY
        return {"status": response.status_code, "body": text[:LARGEST_BODY], "truncated": is_cut}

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


def _allows(entry: str, url: httpx.URL) -> bool:
    if not (match := _ENTRY.fullmatch(entry)):
        return False
    scheme, wanted, port = match[1], match[2] or match[3], match[4]
    if (scheme and scheme != url.scheme) or (
        port and int(port) != (url.port or _PORTS[url.scheme])
    ):
        return False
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
        raise RetryLater(min(after, LONGEST_DELAY), answer)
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
    bare = [url.password]
    for name, value in (*headers.items(), *url.params.multi_items()):
        if is_secret(name):
            bare += [value, value.partition(" ")[2]]  # Without its scheme, such as Bearer.
        if name == "cookie":
            bare += [cookie.partition("=")[2] for cookie in value.split(";")]
    # A shorter one would be found where it is not meant, such as in a number.
    telling = [secret for secret in bare if len(secret) >= _SHORTEST_SECRET]
    found = {s for secret in telling for s in (secret, quote(secret, safe=""))}
    found |= {codec.encode(secret)[1:-1].decode().replace("/", "\\/") for secret in found}
    return sorted(filter(None, found), key=len, reverse=True)


def _hide(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return text
