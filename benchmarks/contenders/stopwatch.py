"""The whole of a no-op job, the same for every contender. Start-up is not timed."""

import itertools
import os
import time
from pathlib import Path

_JOBS = int(os.environ["BENCH_JOBS"])
_FOLDER = Path(os.environ["BENCH_FOLDER"])
_count = itertools.count(1)
_times = []


def tick():
    if (n := next(_count)) in (1, _JOBS):
        _times.append(time.time())
        if n == _JOBS:
            (_FOLDER / "draft").write_text(" ".join(map(str, _times)))
            (_FOLDER / "draft").rename(_FOLDER / "stopwatch")
