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
"""That of one which has reached its limit of jobs or memory."""
HURRY = signal.SIGQUIT
"""Ends a draining worker's grace period."""

_PAUSES = (0.1, 10.0)
_SETTLED_AFTER = 10.0
_STUCK_AFTER = 120
_CLEAN_UP = 60


class WorkerOptions(msgspec.Struct):
    app: str
    queues: list[str]
    concurrency: int
    grace: float
    is_dev: bool = False
    max_jobs: int | None = None
    max_megabytes: int | None = None


class _Seat:
    """The place of one worker process, through its restarts."""

    def __init__(self, options: WorkerOptions) -> None:
        self.restarts = 0
        self._options = options
        self._pause = _PAUSES[0]
        self._restart_at: float | None = None
        # Each process of this seat writes a byte now and then: 1 if it is ready, else 0.
        self._pulses, self._pulse_to = socket.socketpair(type=socket.SOCK_DGRAM)
        self._pulses.setblocking(False)
        self._spawn()

    def close(self) -> None:
        self._pulses.close()
        self._pulse_to.close()

    def listen(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                self.is_ready, self.heard_at = self._pulses.recv(1) == b"1", time.monotonic()
        self.is_ready &= self.process.poll() is None

    def check(self) -> None:
        now = time.monotonic()
        if (code := self.process.poll()) is None:
            return
        if code == RECYCLED:
            processes.kill_group(self.process)
            self.restarts += 1
            self._spawn()
        elif self._restart_at is None:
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
        self._started_at = self.heard_at = time.monotonic()
        self.is_ready = False
        options, pulse_to = msgspec.json.encode(self._options).decode(), self._pulse_to.fileno()
        self.process: subprocess.Popen[bytes] = processes.spawn(
            "broker_sched.worker.process", options, str(pulse_to), pass_fds=[pulse_to]
        )


class Supervisor:
    def __init__(self, options: WorkerOptions, count: int) -> None:
        self._seats = [_Seat(options) for _ in range(count)]
        self._is_stopping = False
        self.grace = options.grace

    def why_not_live(self) -> str | None:
        """A lost broker is no reason: a restart would not bring it back."""
        is_stuck = any(seat.heard_at < time.monotonic() - _STUCK_AFTER for seat in self._seats)
        return "stuck" if is_stuck and not self._is_stopping else None

    def why_not_ready(self) -> str | None:
        if self._is_stopping:
            return "draining"
        return None if any(seat.is_ready for seat in self._seats) else "not consuming"

    def close(self) -> None:
        for seat in self._seats:
            seat.close()

    def check(self) -> bool:
        """Restarts what has died. False if a worker could not work from the very start."""
        if any(s.process.poll() == CANNOT_WORK and not s.restarts for s in self._seats):
            return False
        for seat in self._seats:
            seat.listen()
            seat.check()
        return True

    def stop(self, number: signal.Signals) -> None:
        self._is_stopping = True
        for seat in self._seats:
            seat.process.send_signal(number)

    def kill(self) -> None:
        for process in [seat.process for seat in self._seats if seat.process.poll() is None]:
            log.error("killing worker process %d; its jobs will run again", process.pid)
            processes.kill_group(process)
            process.wait()

    def have_stopped(self) -> bool:
        return all(seat.process.poll() is not None for seat in self._seats)


class StopSignals:
    """Counts requests to stop: the first drains, the second hurries, and the third kills."""

    def __init__(self) -> None:
        self.count = 0
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)

    def _on_signal(self, *_: object) -> None:
        self.count += 1


def drain(supervisor: Supervisor, signals: StopSignals) -> None:
    supervisor.stop(signal.SIGTERM)
    hurried, give_up_at = False, time.monotonic() + supervisor.grace + _CLEAN_UP
    while not supervisor.have_stopped():
        if signals.count > 1 and not hurried:
            hurried, give_up_at = True, min(give_up_at, time.monotonic() + _CLEAN_UP)
            supervisor.stop(HURRY)
        if signals.count > 2 or time.monotonic() > give_up_at:  # A job may hold the GIL.
            supervisor.kill()
        time.sleep(0.02)
    supervisor.close()


def supervise(options: WorkerOptions, count: int, probed_at: tuple[str, int] | None) -> bool:
    """Runs until a signal. Returns whether the workers could work."""
    signals = StopSignals()
    supervisor = Supervisor(options, count)
    with contextlib.ExitStack() as stack:
        try:
            if probed_at is not None:
                checks = supervisor.why_not_live, supervisor.why_not_ready
                url = stack.enter_context(probes.answering(probed_at, *checks))
                log.info("the probes are at %s", url)
            while (can_work := supervisor.check()) and not signals.count:
                time.sleep(0.1)
        finally:
            drain(supervisor, signals)
    return can_work
