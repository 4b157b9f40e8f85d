"""Runs one contender in a process of its own, and prints what it measured as JSON."""

import importlib
import json
import os
import sys
import time

from benchmarks.contenders.stopwatch import JOBS

name, action, task = sys.argv[1:]
contender = importlib.import_module(f"benchmarks.contenders.{name}")

if action == "work":
    os.execv(sys.executable, [sys.executable, "-m", *contender.worker(task).split()])
contender.submit(task if action == "sample" else "nothing")  # The first submit connects.
began, times = time.time(), []
if action == "bulk":
    contender.submit_many(task, JOBS)
elif action == "single":
    for _ in range(JOBS):
        contender.submit(task)
elif action == "idle":
    for _ in range(JOBS):
        time.sleep(0.01)
        contender.submit(task, time.time())
elif action == "call":
    for _ in range(JOBS):
        time.sleep(0.01)
        began = time.time()
        contender.call(task)
        times.append(time.time() - began)
elif action in ("fan_out", "chain"):
    run = getattr(contender, action)
    run(10)
    began = time.time()
    run(JOBS)
print(json.dumps(times or [began, time.time()]), flush=True)
if finish := getattr(contender, "finish", None):
    finish()
os._exit(0)  # Some contenders wait for connections that they never close.
