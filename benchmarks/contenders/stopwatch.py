"""The bodies of the timed jobs, the same for every contender. Start-up is not timed."""

import asyncio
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


def _report():
    (_FOLDER / "draft").write_text(json.dumps(_times))
    (_FOLDER / "draft").rename(_FOLDER / "stopwatch")
