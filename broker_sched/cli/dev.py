"""A broker, a server and a reloading worker for one folder."""

import contextlib
import logging
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import watchfiles

from broker_sched.local.broker import LocalBroker
from broker_sched.processes import interrupt_on_any_stop_signal
from broker_sched.settings import STATE_FOLDER, URL_FILE, state_folder
from broker_sched.tasks.loading import BaseApp
from broker_sched.web.process import server_in_thread
from broker_sched.worker.process.supervisor import StopSignals, Supervisor, WorkerOptions, drain

log = logging.getLogger("broker_sched.dev")


def run(app: BaseApp, worker: WorkerOptions) -> None:
    interrupt_on_any_stop_signal()
    with contextlib.ExitStack() as stack:
        broker = None
        if app._settings.url is None:
            log.info("starting a private RabbitMQ")
            broker = stack.enter_context(LocalBroker(state_folder()))
            log.info("the broker is up, and its URL is in %s/%s", STATE_FOLDER, URL_FILE)
        server = stack.enter_context(server_in_thread(app))

        def check_others() -> None:
            server.check()
            if broker is not None and broker.has_died:
                log.warning("the private RabbitMQ has died; starting it again")
                broker.kill()
                broker.start()

        _work_and_reload(worker, check_others)
        log.info("stopping")


def _work_and_reload(options: WorkerOptions, check_others: Callable[[], None]) -> None:
    signals = StopSignals()
    supervisor: Supervisor | None = None
    is_first_start = True
    edits = watchfiles.watch(
        Path.cwd(),
        watch_filter=watchfiles.PythonFilter(),
        rust_timeout=100,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    try:
        # The first worker starts inside the loop, once the watch is on, so no edit is missed.
        for changed in edits:
            check_others()
            if signals.count:
                return
            if is_first_start:
                supervisor = Supervisor(options, 1)
                is_first_start = False
            elif changed:
                log.info("%s changed; reloading the worker", min(path for _, path in changed))
                if supervisor:
                    drain(supervisor, signals)
                _sync_schedules(options.app)
                supervisor = Supervisor(options, 1)
            elif supervisor and not supervisor.check():
                log.error("the worker cannot start; it will try again when the code changes")
                supervisor = None
    finally:
        edits.close()
        if supervisor:
            drain(supervisor, signals)


def _sync_schedules(app: str) -> None:
    """Syncs the app's schedules in a new process, which imports the edited code.

    Only the last line of an error is logged: if the app does not import, the worker says why.
    """
    command = [sys.executable, "-P", "-m", "broker_sched", "schedules", "sync", app]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        log.warning("the schedules were not synced: %s", done.stderr.strip().rpartition("\n")[2])
