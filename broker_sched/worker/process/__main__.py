"""The program of one worker process, which a supervisor spawns."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys

import msgspec
import uvloop

from broker_sched import forks, logs
from broker_sched.loops import first_of
from broker_sched.model.errors import BrokerSchedError
from broker_sched.processes import die_with_parent
from broker_sched.tasks import loading
from broker_sched.worker.process.recycling import until_limit_reached
from broker_sched.worker.process.supervisor import (
    CANNOT_WORK,
    HURRY,
    NOT_READY,
    READY,
    RECYCLED,
    WorkerOptions,
)
from broker_sched.worker.worker import Worker

log = logging.getLogger("broker_sched.worker")

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_STATUS_SECONDS = 0.25


async def _run(
    app: loading.BaseApp,
    locator: loading.Locator,
    options: WorkerOptions,
    status_socket: socket.socket,
) -> int:
    """Runs a worker until a signal stops it or it is to be recycled. Returns the exit code."""
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    hurry = asyncio.Event()

    def on_stop_signal() -> None:
        stop.set()
        loop.call_later(options.grace, hurry.set)

    loop.add_signal_handler(signal.SIGTERM, on_stop_signal)
    loop.add_signal_handler(signal.SIGINT, on_stop_signal)
    loop.add_signal_handler(HURRY, hurry.set)
    forks.keep_back_handlers([signal.SIGTERM, signal.SIGINT, HURRY])

    async def drain_when_due() -> None:
        await first_of(stop.wait(), until_limit_reached(worker.slots, options.max_megabytes))
        # Recycling waits for as long as jobs take, or a long one would never get to its end.
        await worker.drain(options.grace if stop.is_set() else None, hurry)

    async def report_status() -> None:
        while True:
            status = READY if worker.is_consuming else NOT_READY
            with contextlib.suppress(OSError):
                status_socket.send(status, socket.MSG_DONTWAIT)
            await asyncio.sleep(_STATUS_SECONDS)

    settings = app._settings
    if options.is_dev and "http_allow_hosts" not in settings.model_fields_set:
        settings = settings.model_copy(update={"http_allow_hosts": _LOOPBACK})
    worker = Worker(app._registry, settings, locator, options.queues, options.concurrency)
    worker.slots.max_starts = options.max_jobs
    try:
        await first_of(worker.start(), stop.wait(), report_status())
        if not stop.is_set():
            await first_of(worker.work(), drain_when_due(), report_status())
    finally:
        await worker.close()
    return 0 if stop.is_set() else RECYCLED


def main() -> int:
    options_json, status_fd = die_with_parent()
    options = msgspec.json.decode(options_json, type=WorkerOptions)
    try:
        locator = loading.parse(options.app)
        app = loading.load(locator)
        logs.configure(app._settings.log_level, app._settings.log_format)
        if options.is_dev:
            logging.getLogger("broker_sched.jobs").setLevel(logging.DEBUG)
        with socket.socket(fileno=int(status_fd)) as status_socket:
            code = uvloop.run(_run(app, locator, options, status_socket))
    except BrokerSchedError as error:
        print(logs.explain(error), file=sys.stderr)
        return CANNOT_WORK
    log.info("worker stopped")
    return code


if __name__ == "__main__":
    code = main()
    # A thread that a task started must not keep a drained worker alive.
    signal.signal(signal.SIGALRM, lambda *_: os._exit(code))
    signal.alarm(5)
    sys.exit(code)
