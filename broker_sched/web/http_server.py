"""Runs the web app on a loop of its own, so that no page holds up the tracker's."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator

import uvicorn
import uvloop

from broker_sched.loops import LoopThread
from broker_sched.server.server import Server
from broker_sched.settings import Settings
from broker_sched.web.app import make_app
from broker_sched.web.bridge import Bridge
from broker_sched.web.connections import GuardedProtocol
from broker_sched.web.listener import address_of

log = logging.getLogger("broker_sched.server")


@contextlib.asynccontextmanager
async def serving(
    listener: socket.socket, server: Server, settings: Settings
) -> AsyncIterator[None]:
    config = uvicorn.Config(
        make_app(Bridge(server, settings)),
        log_config=None,
        access_log=False,
        lifespan="off",
        http=GuardedProtocol,
        ws="none",
        server_header=False,
        timeout_graceful_shutdown=2,
    )
    logging.getLogger("uvicorn").setLevel(logging.ERROR)
    web = uvicorn.Server(config)
    thread = LoopThread("broker-sched-web", uvloop.new_event_loop)
    ended = asyncio.wrap_future(thread.submit(web.serve([listener.dup()])))
    log.info("the dashboard and the API are at %s", address_of(listener))
    try:
        yield
    finally:
        web.should_exit = True
        await asyncio.wait([ended], timeout=5)
        await asyncio.to_thread(thread.stop)
