"""The program of one worker process, which a supervisor spawns."""

import asyncio
import logging
import os
import signal
import sys

import msgspec
import uvloop

from broker_sched import logs
from broker_sched.builtin.http import LOOPBACK
from broker_sched.loops import first_of
from broker_sched.model.errors import BrokerSchedError
from broker_sched.processes import follow_parent
from broker_sched.tasks import loading
from broker_sched.worker.supervisor import CANNOT_WORK, HURRY, WorkerOptions
from broker_sched.worker.worker import Worker

log = logging.getLogger("broker_sched.worker")


async def _run(app: loading.BaseApp, locator: loading.Locator, options: WorkerOptions) -> None:
    stop, hurry = asyncio.Event(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    asyncio.get_running_loop().add_signal_handler(HURRY, hurry.set)

    async def drain_when_told() -> None:
        await stop.wait()
        await worker.drain(options.grace, hurry)

    settings = app._settings
    if options.is_dev and "http_allow_hosts" not in settings.model_fields_set:
        settings = settings.model_copy(update={"http_allow_hosts": LOOPBACK})
    worker = Worker(app._registry, settings, locator, options.queues, options.concurrency)
    try:
        await first_of(worker.start(), stop.wait())
        if not stop.is_set():
            await first_of(worker.work(), drain_when_told())
    finally:
        await worker.close()


def main() -> int:
    options = msgspec.json.decode(follow_parent()[0], type=WorkerOptions)
    try:
        locator = loading.parse(options.app)
        app = loading.load(locator)
        logs.configure(app._settings.log_level, app._settings.log_format)
        if options.is_dev:
            logging.getLogger("broker_sched.jobs").setLevel(logging.DEBUG)
        uvloop.run(_run(app, locator, options))
    except BrokerSchedError as error:
        print(logs.explain(error), file=sys.stderr)
        return CANNOT_WORK
    log.info("worker stopped")
    return 0


if __name__ == "__main__":
    code = main()
    # A thread that a task started must not keep a drained worker alive.
    signal.signal(signal.SIGALRM, lambda *_: os._exit(code))
    signal.alarm(5)
    sys.exit(code)
