"""Submits the jobs of `benchmarks.mixed` to one contender, each at its time.

A `mixed_*` contender has `worker(task)`, and a `submit(args, priority, delay)` that any thread may
call and that returns after the broker's confirm.
"""

import importlib
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.contenders.mixed_job import FOLDER
from benchmarks.contenders.mixed_plan import PRIORITIES, SLOTS, plan
from benchmarks.contenders.threaded import THREADS
from benchmarks.harness import until

contender = importlib.import_module(f"benchmarks.contenders.{sys.argv[1]}")
# With several threads, a slow confirm does not hold up the next arrival.
pool = ThreadPoolExecutor(THREADS)


def warm_up(index):
    contender.submit([-1 - index, 0.2, index == 1], PRIORITIES["medium"], 1 if index == 2 else 0)


# Every connection, every slot, a retry and a delay are used once before the clock starts.
warm_up(0)
list(pool.map(warm_up, range(1, 2 * SLOTS)))
until(lambda: (FOLDER / "ended").read_text().count("\n") >= 2 * SLOTS, 90)

jobs = plan()
began = time.time() + 0.5
(FOLDER / "began").write_text(str(began))
submits = []
for number, job in enumerate(jobs):
    time.sleep(max(began + job.arrival - time.time(), 0))
    args = [number, job.seconds, job.is_flaky]
    submits.append(pool.submit(contender.submit, args, PRIORITIES[job.priority], job.delay))
for submit in submits:
    submit.result(60)
os._exit(0)  # Some contenders wait for connections that they never close.
