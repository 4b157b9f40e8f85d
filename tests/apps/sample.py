"""Tasks for tests that run real worker processes. They keep a ledger outside the scheduler."""

import asyncio
import contextlib
import ctypes
import json
import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from broker_sched import App, Limit, Retry, RetryLater, current_job

app = App()
LAB = Path(os.environ["LAB"])
ONCE = Retry(max_retries=0)
QUICKLY = Retry(delay=0.1, factor=1, jitter=False)
resources = {}


def note(kind, label=None):
    with (LAB / "ledger").open("a") as ledger:
        ledger.write(
            json.dumps({"kind": kind, "label": label, "pid": os.getpid(), "at": time.time()}) + "\n"
        )


@app.on_worker_start
def open_pool():
    resources["pool"] = os.getpid()
    note("hook-start")
    with contextlib.suppress(FileNotFoundError):
        (LAB / "slow-start").unlink()
        time.sleep(2)


@app.on_worker_stop
async def close_pool():
    note("hook-stop")


@app.task(name="add")
def add(a: int, b: int) -> int:
    return a + b


@app.task(name="echo")
def echo(*args, **kwargs):
    return [args, kwargs]


@app.task(name="swallow")
def swallow(*args):
    return len(args)


@app.task(name="noop")
def noop():
    pass


@app.task(name="sleep")
def sleep(label, seconds=0):
    note("start", label)
    time.sleep(seconds)
    note("end", label)
    return label


@app.task(name="gated")
def gated(label, gate="open"):
    note("start", label)
    while not (LAB / f"gate-{gate}").exists():
        time.sleep(0.01)
    note("end", label)
    return label


@app.task(name="gated.async")
async def gated_async(label, gate="open"):
    note("start", label)
    try:
        while not (LAB / f"gate-{gate}").exists():
            await asyncio.sleep(0.01)
    except asyncio.CancelledError:
        note("cancelled", label)
        raise
    return label


@app.task(name="busy")
def busy(label, seconds):
    note("start", label)
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


@app.task(name="blocking.async")
async def blocking(label, seconds):
    note("start", label)
    time.sleep(seconds)


@app.task(name="holds.gil", executor="process")
def holds_gil(label, seconds):
    note("start", label)
    ctypes.PyDLL(None).sleep(seconds)


@app.task(name="fail", retry=QUICKLY)
def fail(label, times=10**6):
    note("start", label)
    if current_job().attempt <= times:
        raise ValueError(f"attempt {current_job().attempt} of {label}")
    return current_job().attempt


@app.task(name="fail.unless", retry=ONCE)
def fail_unless(gate):
    note("start", gate)
    if not (LAB / f"gate-{gate}").exists():
        raise KeyError(gate)
    return "mended"


@app.task(name="segfault", retry=QUICKLY)
def segfault():
    note("start", "segfault")
    ctypes.string_at(0)


@app.task(name="kills.worker", retry=QUICKLY)
def kills_worker():
    """Like an out-of-memory killer, it takes the worker along even from a child process."""
    is_child = "broker_sched.executors.process.child" in sys.orig_argv
    os.kill(os.getppid() if is_child else os.getpid(), signal.SIGKILL)
    time.sleep(60)


@app.task(name="killed.once", executor="process", retry=QUICKLY)
def killed_once():
    if current_job().attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


@app.task(name="stuck", timeout=1, retry=ONCE)
def stuck():
    note("start", subprocess.Popen(["sleep", "600"]).pid)
    time.sleep(600)


@app.task(name="pool")
def pool():
    return [os.getpid(), resources["pool"]]


@app.task(name="in.child", executor="process")
async def in_child(gate):
    current_job().progress(1, 2, "half")
    return await gated_async(current_job().id, gate)


@app.task(name="logs", retry=ONCE)
def logs(text):
    logging.getLogger("sample").info("said %s", text)


class Unprintable(Exception):
    def __init__(self, lock):
        self.lock = lock

    def __str__(self):
        raise RuntimeError("no text")

    __repr__ = __reduce__ = __str__


@app.task(name="odd", retry=ONCE)
def odd(kind):
    if kind == "unprintable":
        raise Unprintable(lambda: None)
    if kind == "exit":
        sys.exit(3)
    if kind == "interrupt":
        raise KeyboardInterrupt
    if kind == "cancelled":
        raise asyncio.CancelledError
    if kind == "surrogate":
        raise ValueError("\ud800\x00")
    if kind == "retry":
        raise RetryLater.__new__(RetryLater)
    if kind == "number":
        return [10**5000]
    cycle = []
    cycle.append(cycle)
    return {"object": object(), "cycle": cycle, "huge": "x" * 2**21, "text": "\ud800"}[kind]


@app.task(name="odd.async", retry=ONCE)
async def odd_async(kind):
    return odd(kind)


@app.task(name="polite")
def polite(label):
    note("start", label)
    while not current_job().cancelled:
        time.sleep(0.01)


@app.task(name="tick")
def tick():
    note("start", current_job().tick.timestamp())


@app.task(name="fail.when", retry=QUICKLY)
def fail_when(label):
    gated(label)
    return fail(label, 1)


@app.task(name="hoard")
def hoard(megabytes):
    resources["hoard"] = b"x" * megabytes * 10**6


@app.task(name="identity")
def identity(value):
    return value


@app.task(name="invert", retry=ONCE)
def invert(number, gate=None):
    note("start", number)
    return "mended" if not number and (LAB / f"gate-{gate}").exists() else 1 / number


@app.task(name="rated", limits=[Limit("api", rate="10/s")], retry=QUICKLY)
def rated(label, times=0):
    return fail(label, times)


@app.task(name="exclusive", limits=[Limit("customer", concurrency=1, per="customer")])
def exclusive(label, customer="a", gate="open"):
    return gated(label, gate)


@app.task(
    name="both",
    limits=[Limit("pool", concurrency=2), Limit("customer", concurrency=1, per="customer")],
)
def both(label, customer):
    return sleep(label, 0.02)


app.task(name="rated.in.child", executor="process", limits=[Limit("child", rate="1/s")])(
    sleep.__wrapped__
)


@app.task(name="chatty", retry=QUICKLY)
def chatty(*lines, gate=None, fails=0):
    for line in lines:
        logging.getLogger("sample").warning("%s, in attempt %d", line, current_job().attempt)
    current_job().progress(1_249_993, 2_000_000, lines[0] if lines else None)
    if gate:
        gated(current_job().id, gate)
    if current_job().attempt <= fails:
        raise ValueError(lines[0])
    return {"token": "result-s3cret"}


app.task(name="chatty.in.child", executor="process", retry=QUICKLY)(chatty.__wrapped__)
