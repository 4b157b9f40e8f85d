"""A server with its HTTP side."""

import asyncio
import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent import futures

import uvloop

from broker_sched.loops import LoopThread, first_of
from broker_sched.server.server import Server
from broker_sched.tasks.loading import BaseApp
from broker_sched.web.listening import listen

log = logging.getLogger("broker_sched.server")


async def run_server(app: BaseApp, ready: threading.Event | None = None) -> None:
    """Until it is cancelled. It needs no drain: the broker keeps what is not committed."""
    async with contextlib.AsyncExitStack() as stack:
        server = Server(app)
        stack.push_async_callback(server.close)
        listener = listen(app._settings)
        if listener is not None:
            from broker_sched.web.serving import serving  # FastAPI takes a while to import.

            await stack.enter_async_context(
                serving(stack.enter_context(listener), server, app._settings)
            )
        await server.start()
        if ready is not None:
            ready.set()
        await server.work()


def serve(app: BaseApp) -> None:
    async def run() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await first_of(run_server(app), stop.wait())

    uvloop.run(run())
    log.info("server stopped")


@contextlib.contextmanager
def server_in_thread(app: BaseApp) -> Iterator[Callable[[], None]]:
    """Yields a function that raises what ended the server, if anything did."""
    thread = LoopThread("broker-sched-server", uvloop.new_event_loop)
    ready, stop = threading.Event(), asyncio.Event()
    running = thread.submit(first_of(run_server(app, ready), stop.wait()))
    try:
        while not ready.wait(0.05):
            if running.done():
                running.result()
        yield lambda: running.result() if running.done() else None
    finally:
        thread.loop.call_soon_threadsafe(stop.set)
        futures.wait([running], timeout=30)
        thread.stop()
