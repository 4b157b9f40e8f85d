"""Refuses an oversized body before it is read whole, and too many large ones at once."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from broker_sched.model.errors import RequestFailed
from broker_sched.server.operations import LARGEST_REQUEST
from broker_sched.settings import MIB, Settings

_MOST_BYTES_AT_ONCE = 64 * MIB
_ALWAYS_TAKEN = 64 * 1024


class BodyLimit:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._limits = {
            "/login": 16 * 1024,
            "/schedule": settings.max_job_size,
            "/api/v1/jobs": settings.max_job_size,
            "/api/v1/jobs/batch": LARGEST_REQUEST,
            "/api/v1/runs": LARGEST_REQUEST,
            "/api/v1/schedules": LARGEST_REQUEST,
        }
        self._held_bytes = 0
        self._default = max(MIB, settings.max_job_size)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = "/api/v1/schedules" if "/schedules/" in scope["path"] else scope["path"]
        limit = self._limits.get(path, self._default)
        size = 0
        announced = int(Headers(scope=scope).get("content-length", 0))

        async def receive_within_limit() -> Message:
            nonlocal size
            if announced <= limit:
                message = await receive()
                received = len(message.get("body", b""))
                size += received
                self._held_bytes += received
                if size > _ALWAYS_TAKEN and self._held_bytes > _MOST_BYTES_AT_ONCE:
                    raise RequestFailed("too many large requests at once; try again", "unavailable")
                if size <= limit:
                    return message
            raise RequestFailed(f"the body is over the limit of {limit:,} bytes", "too_large")

        try:
            await self._app(scope, receive_within_limit, send)
        finally:
            self._held_bytes -= size
