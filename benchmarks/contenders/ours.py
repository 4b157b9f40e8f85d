"""Default settings, but for the slots of 1,000 concurrent jobs, and one process for each core."""

import atexit
import os
import time

from benchmarks.contenders import stopwatch
from broker_sched import App, Client, Limit, Retry

app = App()
client = Client()


@app.task(name="noop")
def noop():
    stopwatch.count_job()


@app.task(name="noop_async")
async def noop_async():
    stopwatch.count_job()


@app.task(name="in_child", executor="process")
def in_child():
    stopwatch.count_in_any_process()


@app.task(name="nothing")
def nothing(*args):
    pass


@app.task(name="text")
def text(length):
    return "x" * length


@app.task(name="limited", limits=[Limit("each", concurrency=1, per="key")])
def limited(key):
    pass


@app.task(name="fail", retry=Retry(max_retries=0))
def fail(kind):
    raise [KeyError, ValueError, OSError][kind % 3](kind)


@app.task(name="spin")
def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


@app.task(name="sleep")
def sleep(seconds):
    time.sleep(seconds)


for _function in (stopwatch.nap, stopwatch.stamp, stopwatch.ready):
    app.task(name=_function.__name__)(_function)


def worker(task):
    slots = {"nap": 1000, "in_child": os.cpu_count()}.get(task)
    return f"broker_sched worker {__name__}:app" + f" --concurrency {slots}" * bool(slots)


def submit(task, *args):
    client.submit(task, args=list(args))


def call(task):
    client.submit(task).result(10)


def submit_many(task, count):
    client.submit_many({"task": task} for _ in range(count))


def finish():
    """Lets the client send its last spans."""
    atexit._run_exitfuncs()


def fan_out(width):
    fan = {"task": "nothing", "for_each": list(range(width))}
    steps = {"fan": fan, "join": {"task": "nothing", "args": [{"$result": "fan"}]}}
    client.submit_run({"name": "bench", "steps": steps}).result(120)


def chain(length):
    steps = {str(n): {"task": "nothing", "after": [str(n - 1)] * bool(n)} for n in range(length)}
    run = client.submit_run({"name": "bench", "steps": steps})
    status = client.request("runs.get", {"id": run.id, "wait": 60, "limit": 0}, timeout=90)
    assert status["state"] == "succeeded"
