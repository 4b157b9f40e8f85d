"""Default settings, but for the slots that 1,000 concurrent jobs need."""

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
    return f"broker_sched worker {__name__}:app" + " --concurrency 1000" * (task == "nap")


def submit(task, *args):
    client.submit(task, args=list(args))


def submit_many(task, count):
    client.submit_many({"task": task} for _ in range(count))


def fan_out(width):
    fan = {"task": "nothing", "for_each": list(range(width))}
    steps = {"fan": fan, "join": {"task": "nothing", "args": [{"$result": "fan"}]}}
    client.submit_run({"name": "bench", "steps": steps}).result(120)
