"""Keeps worker processes running. It imports no task code, so no job can crash it."""

import logging
import signal
import subprocess
import time

import msgspec

from broker_sched import processes

log = logging.getLogger("broker_sched.supervisor")

CANNOT_WORK = 78
"""A worker's exit code for a fault that it has explained."""
HURRY = signal.SIGQUIT
"""Ends a draining worker's grace period."""

_PAUSES = (0.1, 10.0)
_SETTLED_AFTER = 10.0


class WorkerOptions(msgspec.Struct):
    app: str
    queues: list[str]
    concurrency: int
    grace: float
    is_dev: bool = False


class _Seat:
    """The place of one worker process, through its restarts."""

    def __init__(self, options: WorkerOptions) -> None:
        self.restarts = 0
        self._options = options
        self._pause = _PAUSES[0]
        self._restart_at: float | None = None
        self._spawn()

    def check(self) -> None:
        now = time.monotonic()
        if (code := self.process.poll()) is None:
            return
        if self._restart_at is None:
            processes.kill_group(self.process)
            if now - self._started_at > _SETTLED_AFTER:
                self._pause = _PAUSES[0]
            log.error(
                "worker process %d %s; starting another in %g s",
                *(self.process.pid, processes.describe_exit(code), self._pause),
            )
            self._restart_at = now + self._pause
            self._pause = min(self._pause * 2, _PAUSES[1])
        elif now >= self._restart_at:
            self.restarts += 1
            self._restart_at = None
            self._spawn()

    def _spawn(self) -> None:
        self._started_at = time.monotonic()
        self.process: subprocess.Popen[bytes] = processes.spawn(
            "broker_sched.worker.process", msgspec.json.encode(self._options).decode()
        )


class Supervisor:
    def __init__(self, options: WorkerOptions, count: int) -> None:
        self._seats = [_Seat(options) for _ in range(count)]

    def check(self) -> bool:
        """Restarts what has died. False if a worker could not work from the very start."""
        if any(s.process.poll() == CANNOT_WORK and not s.restarts for s in self._seats):
            return False
        for seat in self._seats:
            seat.check()
        return True

    def send(self, number: signal.Signals) -> None:
        for seat in self._seats:
            seat.process.send_signal(number)

    def have_stopped(self) -> bool:
        return all(seat.process.poll() is not None for seat in self._seats)


class StopSignals:
    """Counts requests to stop: the first drains, and the second ends the grace period."""

    def __init__(self) -> None:
        self.count = 0
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)

    def _on_signal(self, *_: object) -> None:
        self.count += 1


def drain(supervisor: Supervisor, signals: StopSignals) -> None:
    supervisor.send(signal.SIGTERM)
    hurried = False
    while not supervisor.have_stopped():
        if signals.count > 1 and not hurried:
            hurried = True
            supervisor.send(HURRY)
        time.sleep(0.02)


def supervise(options: WorkerOptions, count: int) -> bool:
    """Runs until a signal. Returns whether the workers could work."""
    signals = StopSignals()
    supervisor = Supervisor(options, count)
    while (can_work := supervisor.check()) and not signals.count:
        time.sleep(0.1)
    drain(supervisor, signals)
    return can_work
