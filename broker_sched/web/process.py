"""Runs a server together with its web app: as a whole process, or on a thread."""

import asyncio
import contextlib
import gc
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import NamedTuple

import uvloop

from broker_sched.loops import LoopThread, first_of
from broker_sched.server.server import Server
from broker_sched.tasks.loading import BaseApp
from broker_sched.web.listener import address_of, listen

log = logging.getLogger("broker_sched.server")


async def run_server(app: BaseApp, ready: Callable[[str | None], None] = lambda url: None) -> None:
    """Runs a server until it is cancelled. `ready` gets the HTTP address, if there is one.

    A server needs no graceful stop: the broker keeps whatever the server has not committed.
    """
    async with contextlib.AsyncExitStack() as stack:
        server = Server(app)
        stack.push_async_callback(server.close)
        listener = listen(app._settings)
        if listener is not None:
            from broker_sched.web.http_server import serving  # FastAPI takes a while to import.

            await stack.enter_async_context(
                serving(stack.enter_context(listener), server, app._settings)
            )
        await server.start()
        ready(None if listener is None else address_of(listener))
        await server.work()


def serve(app: BaseApp) -> None:
    """Runs a server as all that this process does, until a signal stops it."""

    async def run() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await first_of(run_server(app, lambda url: _shorten_pauses()), stop.wait())

    uvloop.run(run())
    log.info("server stopped")


def _shorten_pauses() -> None:
    """Keeps the interpreter from delaying the clock while another thread checks a large workflow.

    These settings hold for the whole process, so a server inside a user's program leaves them.
    """
    # A full collection stops every thread, for a quarter of a second among a million objects.
    gc.freeze()
    gc.set_threshold(10_000, 10, 50)
    # A transaction gives up the GIL at each statement, and waits this long to have it back.
    sys.setswitchinterval(0.0005)


class RunningServer(NamedTuple):
    http_url: str | None
    check: Callable[[], None]
    """Raises what ended the server, if anything did."""


@contextlib.contextmanager
def server_in_thread(app: BaseApp) -> Iterator[RunningServer]:
    thread = LoopThread("broker-sched-server", uvloop.new_event_loop)
    ready = futures.Future[str | None]()
    stop = asyncio.Event()
    running = thread.submit(first_of(run_server(app, ready.set_result), stop.wait()))

    def check() -> None:
        if running.done():
            running.result()

    try:
        while not futures.wait([ready], 0.05).done:
            check()
        yield RunningServer(ready.result(), check)
    finally:
        thread.loop.call_soon_threadsafe(stop.set)
        futures.wait([running], timeout=30)
        thread.stop()
