"""The body of the job in `benchmarks.mixed`. It notes times in files, which processes can share."""

import asyncio
import contextlib
import os
import time
from pathlib import Path

FOLDER = Path(os.environ["BENCH_FOLDER"])

_FILES = {
    kind: os.open(FOLDER / kind, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    for kind in ("started", "ended")
}


class FirstAttempt(Exception):
    pass


def work(number, seconds, is_flaky):
    with _attempt(number, is_flaky):
        time.sleep(seconds)


async def work_async(number, seconds, is_flaky):
    with _attempt(number, is_flaky):
        await asyncio.sleep(seconds)


@contextlib.contextmanager
def _attempt(number, is_flaky):
    _mark("started", number)
    yield
    if is_flaky and not (failed := FOLDER / f"failed{number}").exists():
        failed.touch()
        raise FirstAttempt
    _mark("ended", number)


def _mark(kind, number):
    os.write(_FILES[kind], f"[{number}, {time.time()}]\n".encode())
