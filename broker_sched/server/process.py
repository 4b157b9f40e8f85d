"""A server that has its process to itself."""

import asyncio
import logging
import signal

import uvloop

from broker_sched.loops import first_of
from broker_sched.model.control import SyncSchedules
from broker_sched.server.server import Server
from broker_sched.settings import Settings

log = logging.getLogger("broker_sched.server")


def serve(settings: Settings, queues: list[str], declared: SyncSchedules | None) -> None:
    """Until a signal. It needs no drain: the broker keeps what is not committed."""

    async def run() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)

        async def work() -> None:
            await server.start(declared)
            await server.work()

        server = Server(settings, queues)
        try:
            await first_of(work(), stop.wait())
        finally:
            await server.close()

    uvloop.run(run())
    log.info("server stopped")
