"""Lets the web app, which has its own event loop, call operations on the server's loop."""

import asyncio
import contextvars
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

from starlette.requests import Request

from broker_sched.model import codec
from broker_sched.model.errors import RequestFailed
from broker_sched.protocol.requests import OPERATIONS
from broker_sched.server.operations.context import CALLER, Caller
from broker_sched.server.server import Server
from broker_sched.settings import Settings

T = TypeVar("T")

_TRACE_HEADERS = ("traceparent", "tracestate", "baggage")


class Bridge:
    """Runs operations on the loop on which it was created, which must be the server's."""

    def __init__(self, server: Server, settings: Settings) -> None:
        self.server = server
        self.settings = settings
        self._loop = asyncio.get_running_loop()

    async def call(
        self, request: Request, op: str, params: Mapping[str, Any] | bytes = b"{}"
    ) -> Any:
        """Returns the operation's result, or raises `RequestFailed`."""
        if not OPERATIONS[op].reads_only and not request.state.can_change:
            raise RequestFailed("this token can only read", "forbidden")
        if not self.server.has_started:
            raise RequestFailed("the server is starting; try again", "unavailable")
        body = params if isinstance(params, bytes) else codec.encode(params)
        headers = {
            name: request.headers[name] for name in _TRACE_HEADERS if name in request.headers
        }
        caller = Caller(f"HTTP from {request.client.host if request.client else '?'}", headers)

        async def carry_out() -> Any:
            CALLER.set(caller)
            return await self.server.context.carry_out(op, body)

        return await self.on_server_loop(carry_out())

    async def on_server_loop(self, work: Coroutine[Any, Any, T]) -> T:
        done = contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, self._loop)
        return await asyncio.wrap_future(done)


def bridge_of(request: Request) -> Bridge:
    bridge: Bridge = request.app.state.bridge
    return bridge


async def call(request: Request, op: str, params: Mapping[str, Any] | bytes = b"{}") -> Any:
    return await bridge_of(request).call(request, op, params)
