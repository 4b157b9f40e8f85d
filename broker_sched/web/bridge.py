"""Lets the web app, which has its own event loop, call operations on the server's loop."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

from starlette.requests import Request

from broker_sched.logs import printable
from broker_sched.model import codec
from broker_sched.model.errors import RequestFailed
from broker_sched.protocol.requests import OPERATIONS
from broker_sched.server.operations import refusing
from broker_sched.server.operations.context import CALLER, Caller, Context
from broker_sched.server.server import Server
from broker_sched.settings import Settings
from broker_sched.web.errors import wants_json

P = ParamSpec("P")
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
        if not OPERATIONS[op].reads_only:
            refuse_if_read_only(request)
        body = params if isinstance(params, bytes) else codec.encode(params)
        headers = {
            name: request.headers[name] for name in _TRACE_HEADERS if name in request.headers
        }
        is_person = not wants_json(request)
        source = f"{'the dashboard' if is_person else 'HTTP'} from {address_of_client(request)}"

        context = self._context()

        async def carry_out() -> Any:
            CALLER.set(Caller(source, headers, is_person))
            return await context.carry_out(op, body)

        return await self.on_server_loop(carry_out())

    async def run(
        self,
        function: Callable[Concatenate[Context, P], Awaitable[T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Calls a function of `server.operations` that is no public operation."""
        context = self._context()

        async def run() -> T:
            with refusing("a request"):
                return await function(context, *args, **kwargs)

        return await self.on_server_loop(run())

    async def on_server_loop(self, work: Coroutine[Any, Any, T]) -> T:
        done = contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, self._loop)
        return await asyncio.wrap_future(done)

    def _context(self) -> Context:
        if not self.server.has_started:
            raise RequestFailed("the server is starting; try again", "unavailable")
        return self.server.context


def refuse_if_read_only(request: Request) -> None:
    if request.state.is_login_unchecked:
        raise RequestFailed("the server cannot check your login in its database", "unavailable")
    if not request.state.can_change:
        raise RequestFailed("this token can only read", "forbidden")


def address_of_client(request: Request) -> str:
    """Behind a proxy that uvicorn trusts, this is from `X-Forwarded-For`."""
    return printable(request.client.host[:100]) if request.client else "?"


def bridge_of(request: Request) -> Bridge:
    bridge: Bridge = request.app.state.bridge
    return bridge


async def call(request: Request, op: str, params: Mapping[str, Any] | bytes = b"{}") -> Any:
    return await bridge_of(request).call(request, op, params)
