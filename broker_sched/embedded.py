"""`app.running()`: a server, a worker and if need be a broker, inside the user's own process."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

import uvloop

from broker_sched.amqp.errors import ConnectionLost
from broker_sched.local.broker import LocalBroker
from broker_sched.loops import BackgroundTasks, LoopThread
from broker_sched.model.errors import ConfigError
from broker_sched.server.namespace_lock import AnotherServer
from broker_sched.server.server import Server
from broker_sched.settings import state_folder
from broker_sched.tasks import loading
from broker_sched.worker.worker import Worker

log = logging.getLogger(__name__)


class _Scheduler:
    def __init__(self, app: loading.BaseApp, concurrency: int) -> None:
        self._app = app
        self._concurrency = concurrency
        self._tasks = BackgroundTasks()
        self._server: Server | None = None
        self._worker: Worker | None = None

    async def start(self) -> None:
        registry = self._app._registry
        settings = self._app._settings
        self._server = Server(self._app)
        try:
            await self._server.start()
            self._tasks.start(self._server.work())
        except AnotherServer:
            log.info("the namespace has a server already, which records this worker's jobs")
            await self._server.close()
            self._server = None
        self._worker = Worker(registry, settings, loading.locate(self._app), [], self._concurrency)
        await self._worker.start()
        self._tasks.start(self._worker.work())

    async def drain(self, grace: float, *, finish_queued: bool) -> None:
        assert self._worker is not None
        deadline = time.monotonic() + grace
        if finish_queued:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._until_idle(self._worker), grace)
        await self._worker.drain(max(deadline - time.monotonic(), 0), asyncio.Event())
        if self._server is not None:
            with contextlib.suppress(TimeoutError, ConnectionLost):
                await asyncio.wait_for(self._server.catch_up(), self._app._settings.request_timeout)

    async def _until_idle(self, worker: Worker) -> None:
        """Waits until the worker and the server are idle at the same time.

        One check of each is not enough: when the server records a step, it releases the next.
        """
        while True:
            await worker.until_idle()
            acks = worker.acked_batches
            if self._server is not None:
                with contextlib.suppress(ConnectionLost):
                    await self._server.until_idle()
            if await worker.is_idle() and acks == worker.acked_batches:
                return

    async def close(self) -> None:
        await self._tasks.cancel()
        for part in (self._worker, self._server):
            if part is not None:
                await part.close()


@contextlib.contextmanager
def embed(app: loading.BaseApp, concurrency: int, grace: float) -> Iterator[None]:
    if loading.is_loading():
        raise ConfigError(
            "app.running() was reached while a worker imported the app: "
            'put it under `if __name__ == "__main__":`'
        )
    if concurrency < 1:
        raise ConfigError(f"concurrency must be at least 1, not {concurrency}")
    app._registry.load()
    with contextlib.ExitStack() as stack:
        if not app._settings.find_urls():
            stack.enter_context(LocalBroker(state_folder()))
        thread = LoopThread("broker-sched-embedded", uvloop.new_event_loop)
        stack.callback(thread.stop)
        scheduler = _Scheduler(app, concurrency)
        stack.callback(lambda: thread.run(scheduler.close()))
        thread.run(scheduler.start())
        ended_well = False
        try:
            yield
            ended_well = True
        finally:
            thread.run(scheduler.drain(grace, finish_queued=ended_well))
