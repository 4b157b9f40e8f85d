"""The bodies of the timed jobs, the same for every contender. Start-up is not timed."""

import asyncio
import functools
import itertools
import json
import os
import time
from pathlib import Path

URL = os.environ["BROKER_SCHED_URL"]
QUEUE = os.environ["BROKER_SCHED_NAMESPACE"]
JOBS = int(os.environ["BENCH_JOBS"])

_FOLDER = Path(os.environ["BENCH_FOLDER"])
_count = itertools.count(1)
_times = []


def count_job():
    if (n := next(_count)) in (1, JOBS):
        _times.append(time.time())
        if n == JOBS:
            _report()


def count_in_any_process():
    """Like `count_job`, for a pool of processes. The count is the size of a file."""
    tally = _tally()
    os.write(tally, b".")
    if (n := os.lseek(tally, 0, os.SEEK_CUR)) == 1:
        (_FOLDER / "began").write_text(str(time.time()))
    elif n == JOBS:
        _times.extend([float((_FOLDER / "began").read_text()), time.time()])
        _report()


async def nap():
    if not _times:
        _times.append(time.time())
    await asyncio.sleep(0.1)
    if next(_count) == JOBS:
        _times.append(time.time())
        _report()


def stamp(submitted_at):
    _times.append(time.time() - submitted_at)
    if len(_times) == JOBS:
        _report()


def ready():
    (_FOLDER / "ready").touch()


@functools.cache
def _tally():
    """Each process opens the file itself, or the forks would share one position in it."""
    return os.open(_FOLDER / "tally", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def _report():
    (_FOLDER / "draft").write_text(json.dumps(_times))
    (_FOLDER / "draft").rename(_FOLDER / "stopwatch")
