"""Runs a program in a process group that ends with the job, or with the worker."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

# Kills its process group when its input ends, which happens when the worker dies, even by SIGKILL.
# No text from a job ever reaches this shell.
_WATCHDOG = ["/bin/sh", "-c", "trap '' HUP INT QUIT TERM; read -r _; kill -s KILL 0"]
_LAST_OUTPUT_TIMEOUT = 1


class Completed(NamedTuple):
    code: int
    stdout: str
    stderr: str
    truncated: bool


class _OutputCollector(asyncio.SubprocessProtocol):
    """Keeps the end of a program's output, and signals its exit.

    asyncio's `Process.wait` would also wait for whatever else holds the program's pipes.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.output = {1: bytearray(), 2: bytearray()}
        self.is_truncated = False
        self.exited = asyncio.Event()
        self.closed = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        kept = self.output[fd]
        kept += data
        if len(kept) > self._max_bytes:
            del kept[: len(kept) - self._max_bytes]
            self.is_truncated = True

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


async def run(argv: list[str], stdin: bytes, max_output: int, **popen: Any) -> Completed:
    collector = _OutputCollector(max_output)
    transport = None
    try:
        with _new_group() as group:
            transport, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: collector,
                *argv,
                stdin=subprocess.PIPE if stdin else subprocess.DEVNULL,
                process_group=group,
                **popen,
            )
            if stdin:
                pipe = cast(asyncio.WriteTransport, transport.get_pipe_transport(0))
                pipe.write(stdin)
                pipe.close()
            await collector.exited.wait()
    finally:
        if transport is not None:
            await _close(transport, collector)
    stdout, stderr = (kept.decode(errors="replace") for kept in collector.output.values())
    return Completed(cast(int, transport.get_returncode()), stdout, stderr, collector.is_truncated)


async def _close(transport: asyncio.SubprocessTransport, collector: _OutputCollector) -> None:
    with contextlib.closing(transport), contextlib.suppress(TimeoutError):
        if transport.get_returncode() is None:  # It may have left the group, as `timeout` does.
            _kill_group(transport.get_pid())
        # A daemon that has left the group may keep the pipes open for ever.
        async with asyncio.timeout(_LAST_OUTPUT_TIMEOUT):
            await collector.closed.wait()


@contextlib.contextmanager
def _new_group() -> Iterator[int]:
    """Yields the id of a new process group, and kills the group afterwards.

    The watchdog leads the group, so that the id cannot be reused before the kill.
    """
    with subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, env={}, process_group=0) as watchdog:
        try:
            yield watchdog.pid
        finally:
            _kill_group(watchdog.pid)


def _kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
