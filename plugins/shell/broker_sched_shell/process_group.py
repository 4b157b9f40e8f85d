"""Runs a program in a process group that ends with the job, or with the worker."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

# Its input ends when the worker does, even by SIGKILL. No job's text comes near this shell.
_GUARD = ["/bin/sh", "-c", "trap '' HUP INT QUIT TERM; read -r _; kill -s KILL 0"]
_LAST_OUTPUT_TIMEOUT = 1


class Ending(NamedTuple):
    code: int
    stdout: str
    stderr: str
    truncated: bool


class _Listener(asyncio.SubprocessProtocol):
    """asyncio's `Process.wait` would also wait for whatever else holds the program's pipes."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.output = {1: bytearray(), 2: bytearray()}
        self.is_cut = False
        self.exited = asyncio.Event()
        self.closed = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        kept = self.output[fd]
        kept += data
        if len(kept) > self._most:
            del kept[: len(kept) - self._most]
            self.is_cut = True

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


async def run(argv: list[str], stdin: bytes, max_output: int, **popen: Any) -> Ending:
    listener, transport = _Listener(max_output), None
    try:
        with _new_group() as group:
            transport, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: listener,
                *argv,
                stdin=subprocess.PIPE if stdin else subprocess.DEVNULL,
                process_group=group,
                **popen,
            )
            if stdin:
                pipe = cast(asyncio.WriteTransport, transport.get_pipe_transport(0))
                pipe.write(stdin)
                pipe.close()
            await listener.exited.wait()
    finally:
        if transport is not None:
            await _close(transport, listener)
    stdout, stderr = (kept.decode(errors="replace") for kept in listener.output.values())
    return Ending(cast(int, transport.get_returncode()), stdout, stderr, listener.is_cut)


async def _close(transport: asyncio.SubprocessTransport, listener: _Listener) -> None:
    with contextlib.closing(transport), contextlib.suppress(TimeoutError):
        if transport.get_returncode() is None:  # It may have left the group, as `timeout` does.
            _kill_group(transport.get_pid())
        # A daemon that has left the group may keep the pipes open for ever.
        async with asyncio.timeout(_LAST_OUTPUT_TIMEOUT):
            await listener.closed.wait()


@contextlib.contextmanager
def _new_group() -> Iterator[int]:
    """The guard leads the group, so that its id cannot be reused before we kill it."""
    with subprocess.Popen(_GUARD, stdin=subprocess.PIPE, env={}, process_group=0) as guard:
        try:
            yield guard.pid
        finally:
            _kill_group(guard.pid)


def _kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
