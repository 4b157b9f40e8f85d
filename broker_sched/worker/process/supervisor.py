"""Keeps worker processes running. It imports no task code, so no job can crash it."""

import contextlib
import logging
import signal
import socket
import subprocess
import time

import msgspec

from broker_sched import processes
from broker_sched.worker.process import probes

log = logging.getLogger("broker_sched.supervisor")

CANNOT_WORK = 78
"""A worker's exit code for a fault that it has explained."""
RECYCLED = 75
"""A worker's exit code when it has reached its limit of jobs or memory."""
HURRY = signal.SIGQUIT
"""Ends a draining worker's grace period."""
READY = b"1"
NOT_READY = b"0"
"""A worker sends its supervisor one of these status bytes several times a second."""

_FIRST_RESTART_DELAY = 0.1
_LONGEST_RESTART_DELAY = 10.0
_STABLE_AFTER_SECONDS = 10.0
"""A process that lived this long is restarted with the first delay again."""
_STUCK_AFTER_SECONDS = 120
"""A process that sent no status for this long fails the liveness probe."""
_CLEAN_UP_SECONDS = 60
"""How long after its grace period a process is killed."""


class WorkerOptions(msgspec.Struct):
    """What a supervisor passes to each of its worker processes."""

    app: str
    queues: list[str]
    concurrency: int
    grace: float
    is_dev: bool = False
    max_jobs: int | None = None
    max_megabytes: int | None = None


class _SupervisedWorker:
    """One worker process, and each process that replaces it."""

    def __init__(self, options: WorkerOptions) -> None:
        self.restarts = 0
        self._options = options
        self._restart_delay = _FIRST_RESTART_DELAY
        self._restart_at: float | None = None
        self._status_reader, self._status_writer = socket.socketpair(type=socket.SOCK_DGRAM)
        self._status_reader.setblocking(False)
        self._spawn()

    def close(self) -> None:
        self._status_reader.close()
        self._status_writer.close()

    def read_status(self) -> None:
        """Reads all status bytes that have come. The last one counts."""
        with contextlib.suppress(BlockingIOError):
            while True:
                self.is_ready = self._status_reader.recv(1) == READY
                self.heard_at = time.monotonic()
        if self.process.poll() is not None:
            self.is_ready = False

    def restart_if_exited(self) -> None:
        """Replaces a recycled process at once, and a dead one after a delay that doubles."""
        now = time.monotonic()
        if (code := self.process.poll()) is None:
            return
        if code == RECYCLED:
            processes.kill_group(self.process)
            self.restarts += 1
            self._spawn()
        elif self._restart_at is None:
            processes.kill_group(self.process)
            if now - self._started_at > _STABLE_AFTER_SECONDS:
                self._restart_delay = _FIRST_RESTART_DELAY
            log.error(
                "worker process %d %s; starting another in %g s",
                self.process.pid,
                processes.describe_exit(code),
                self._restart_delay,
            )
            self._restart_at = now + self._restart_delay
            self._restart_delay = min(self._restart_delay * 2, _LONGEST_RESTART_DELAY)
        elif now >= self._restart_at:
            self.restarts += 1
            self._restart_at = None
            self._spawn()

    def _spawn(self) -> None:
        self._started_at = self.heard_at = time.monotonic()
        self.is_ready = False
        options_json = msgspec.json.encode(self._options).decode()
        status_fd = self._status_writer.fileno()
        self.process: subprocess.Popen[bytes] = processes.spawn(
            "broker_sched.worker.process", options_json, str(status_fd), pass_fds=[status_fd]
        )


class Supervisor:
    """Starts `count` worker processes. Call `check` often, and `drain` in the end."""

    def __init__(self, options: WorkerOptions, count: int) -> None:
        self._workers = [_SupervisedWorker(options) for _ in range(count)]
        self._is_stopping = False
        self.grace = options.grace

    def why_not_live(self) -> str | None:
        """The liveness probe. A lost broker does not fail it, as a restart would not help."""
        stuck_before = time.monotonic() - _STUCK_AFTER_SECONDS
        is_stuck = any(worker.heard_at < stuck_before for worker in self._workers)
        return "stuck" if is_stuck and not self._is_stopping else None

    def why_not_ready(self) -> str | None:
        """The readiness probe. One process that consumes is enough."""
        if self._is_stopping:
            return "draining"
        return None if any(worker.is_ready for worker in self._workers) else "not consuming"

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def check(self) -> bool:
        """Restarts what has died. Returns False if a worker could not work from the very start."""
        for worker in self._workers:
            if worker.process.poll() == CANNOT_WORK and not worker.restarts:
                return False
        for worker in self._workers:
            worker.read_status()
            worker.restart_if_exited()
        return True

    def stop(self, number: signal.Signals) -> None:
        """Sends a signal to every worker process."""
        self._is_stopping = True
        for worker in self._workers:
            worker.process.send_signal(number)

    def kill(self) -> None:
        alive = [worker.process for worker in self._workers if worker.process.poll() is None]
        for process in alive:
            log.error("killing worker process %d; its jobs will run again", process.pid)
            processes.kill_group(process)
            process.wait()

    def have_stopped(self) -> bool:
        return all(worker.process.poll() is not None for worker in self._workers)


class StopSignals:
    """Counts requests to stop: the first drains, the second hurries, and the third kills."""

    def __init__(self) -> None:
        self.count = 0
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                continue  # The program runs under nohup.
            signal.signal(number, self._on_signal)

    def _on_signal(self, *_: object) -> None:
        self.count += 1


def drain(supervisor: Supervisor, signals: StopSignals) -> None:
    """Asks the workers to drain, waits for them, and kills those that take too long."""
    supervisor.stop(signal.SIGTERM)
    hurried = False
    kill_at = time.monotonic() + supervisor.grace + _CLEAN_UP_SECONDS
    while not supervisor.have_stopped():
        if signals.count > 1 and not hurried:
            hurried = True
            kill_at = min(kill_at, time.monotonic() + _CLEAN_UP_SECONDS)
            supervisor.stop(HURRY)
        # A worker cannot act on a signal while one of its jobs holds the GIL.
        if signals.count > 2 or time.monotonic() > kill_at:
            supervisor.kill()
        time.sleep(0.02)
    supervisor.close()


def supervise(options: WorkerOptions, count: int, probed_at: tuple[str, int] | None) -> bool:
    """Keeps workers running until a signal comes. Returns whether they could work."""
    signals = StopSignals()
    supervisor = Supervisor(options, count)
    with contextlib.ExitStack() as stack:
        try:
            if probed_at is not None:
                serving = probes.serving(
                    probed_at, live=supervisor.why_not_live, ready=supervisor.why_not_ready
                )
                url = stack.enter_context(serving)
                log.info("the probes are at %s", url)
            while (can_work := supervisor.check()) and not signals.count:
                time.sleep(0.1)
        finally:
            drain(supervisor, signals)
    return can_work
