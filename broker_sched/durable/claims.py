"""Gets journals from a server. It lives on the client's loop.

The claims that are made while an earlier request is under way go out together.
"""

import asyncio
import functools
import weakref
from collections.abc import Awaitable, Callable

from broker_sched.amqp.connection import set_if_pending
from broker_sched.client.session import ClientSession
from broker_sched.durable.playback import size_of
from broker_sched.loops import BackgroundTasks
from broker_sched.model import codec
from broker_sched.model.errors import (
    BrokerUnavailable,
    RequestFailed,
    ServerUnavailable,
)
from broker_sched.model.journal import MOST_BYTES, Answer, Claim, Grant
from broker_sched.protocol.requests import MOST_CLAIMS, ClaimJournals

_MOST_LOADED = 2 * MOST_BYTES
"""Signals and the results of children may take a journal past its limit."""


class _Batcher:
    def __init__(self, send: Callable[[list[Claim]], Awaitable[list[Grant]]]) -> None:
        self._send = send
        self._waiting: list[tuple[Claim, asyncio.Future[Grant]]] = []
        self._sending: asyncio.Task[None] | None = None

    def add(self, item: Claim) -> asyncio.Future[Grant]:
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append((item, answer))
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send_all())
        return answer

    async def _send_all(self) -> None:
        while batch := self._waiting[:MOST_CLAIMS]:
            del self._waiting[:MOST_CLAIMS]
            try:
                grants = await self._send([claim for claim, _ in batch])
            except Exception as error:
                for future in (future for _, future in batch if not future.done()):
                    future.set_exception(error)
            else:
                for (_, future), grant in zip(batch, grants, strict=True):
                    set_if_pending(future, grant)


class Claimer:
    def __init__(self, session: ClientSession) -> None:
        self._session = weakref.proxy(session)
        self._claims = _Batcher(functools.partial(self._ask, catches_up=False))
        # Apart, since a server may need long to catch up.
        self._unsure = _Batcher(functools.partial(self._ask, catches_up=True))
        self._outage: ServerUnavailable | None = None
        self._background = BackgroundTasks()

    async def claim(self, claim: Claim) -> Grant:
        """Returns a grant with the whole journal, unless that is far over its limit."""
        grant: Grant = await self._claims.add(claim)
        if grant.answer is Answer.UNSURE:
            grant = await self._unsure.add(claim)
        size = sum(map(size_of, grant.entries))
        while (start := grant.first + len(grant.entries)) < grant.length and size < _MOST_LOADED:
            page = await self._session.request("journals.read", {"id": claim.id, "position": start})
            if not page.entries or page.entries[0].position != start:
                raise RequestFailed("the journal has changed while it was read", "unavailable")
            grant.entries += page.entries[: grant.length - start]
            size += sum(map(size_of, page.entries))
        return grant

    async def _ask(self, claims: list[Claim], *, catches_up: bool) -> list[Grant]:
        if self._outage is not None:  # Or each claim would keep a slot from plain jobs for long.
            raise ServerUnavailable(str(self._outage))
        try:
            return await self._request(claims, catches_up)
        except ServerUnavailable as error:
            if self._outage is None:
                self._outage = error
                self._background.start(self._until_answered())
            raise

    async def _request(self, claims: list[Claim], catches_up: bool) -> list[Grant]:
        request = codec.encode(ClaimJournals(claims, catches_up))
        grants: list[Grant] = (await self._session.request("journals.claim", request)).grants
        return grants

    async def _until_answered(self) -> None:
        while self._outage is not None:
            try:
                await self._request([], catches_up=False)
            except (ServerUnavailable, BrokerUnavailable):
                await asyncio.sleep(0.1)
                continue
            except RequestFailed:
                pass
            self._outage = None


_CLAIMERS: "weakref.WeakKeyDictionary[ClientSession, Claimer]" = weakref.WeakKeyDictionary()


def claimer_of(session: ClientSession) -> Claimer:
    if session not in _CLAIMERS:
        _CLAIMERS[session] = Claimer(session)
    return _CLAIMERS[session]
