"""Keeps slow or silent HTTP clients from using up the server's memory and descriptors."""

import asyncio
from typing import Any, cast

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

MOST_CONNECTIONS = 512
READ_SECONDS = 30
"""The time in which a request must have arrived whole."""


class GuardedProtocol(H11Protocol):
    """uvicorn itself times a connection out only between two requests."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch_reading()
        if len(self.connections) > MOST_CONNECTIONS:
            # The slowest makes room, so that a probe gets through however many there are.
            reading = [
                each for each in cast(set[GuardedProtocol], self.connections) if each._deadline
            ]
            min(reading, key=GuardedProtocol._reading_until)._drop()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._watch_reading()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._watch_reading()

    def connection_lost(self, exc: Any) -> None:
        self._stop_watching()
        super().connection_lost(exc)

    def _watch_reading(self) -> None:
        if self.conn.their_state not in (h11.IDLE, h11.SEND_BODY) or self.transport.is_closing():
            self._stop_watching()
        elif self._deadline is None:
            self._deadline = self.loop.call_later(READ_SECONDS, self._drop)

    def _stop_watching(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def _reading_until(self) -> float:
        assert self._deadline is not None
        return self._deadline.when()

    def _drop(self) -> None:
        self._stop_watching()
        self.transport.abort()
