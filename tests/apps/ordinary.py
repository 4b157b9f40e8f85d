"""Tasks that do what ordinary programs do: fork, use pools, wait for others, and set up logging."""

import asyncio
import concurrent.futures
import functools
import logging
import logging.config
import multiprocessing
import os
import sys
import time

from broker_sched import App, Blueprint, Retry, SoftTimeout, current_job

library = Blueprint(priority="high")
app = App(include=[library], retry=Retry(max_retries=0))

if os.environ.get("OWN_LOGGING"):
    logging.config.dictConfig(
        {
            "version": 1,
            "filters": {"job": {"()": "broker_sched.JobLogFilter"}},
            "formatters": {"own": {"format": "%(name)s job=%(job_id)s %(message)s"}},
            "handlers": {
                "own": {"class": "logging.StreamHandler", "formatter": "own", "filters": ["job"]}
            },
            "root": {"handlers": ["own"], "level": "INFO"},
        }
    )


@library.task(name="square")
def square(number: int) -> int:
    return number**2


@app.task(name="pools")
def pools(method: str):
    context = multiprocessing.get_context(method)
    for _ in range(10 if method == "fork" else 1):
        with context.Pool(3) as pool:
            assert pool.map(abs, range(-100, 0)) == list(range(100, 0, -1))
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        squares = list(pool.map(square, [2, 3]))
    child = context.Process(target=time.sleep, args=[600])
    child.start()
    child.terminate()
    child.join()
    return [squares, child.exitcode]


@app.task(name="exits.below")
async def exits_below():
    async def leave():
        sys.exit(3)

    await asyncio.gather(leave())


@app.task(name="exits.after")
async def exits_after():
    asyncio.get_running_loop().call_soon(sys.exit, 3)


earlier_jobs = []


@app.task(name="reports.late")
def reports_late():
    """As a thread would that has outlived its job."""
    for job in earlier_jobs:
        job.progress(1, 2)
    earlier_jobs.append(current_job())
    return len(earlier_jobs)


@app.task(name="forks")
def forks():
    if not (child := os.fork()):
        sys.exit(7)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


for function in (pools, forks):

    async def on_the_loop(*args, function=function):
        return function(*args)

    app.task(name=f"{function.name}.async")(on_the_loop)


@app.task(name="parent")
def parent():
    return square.options(queue="later").submit(2).result()


@app.task(name="fails")
def fails():
    logging.getLogger("ordinary").info("about to fail")
    raise KeyError("amqp://user:hunter2@host")


@app.task(name="tidy", soft_timeout=0.2, timeout=60)
def tidy(cleans_up: bool):
    try:
        time.sleep(600)
    except SoftTimeout:
        if not cleans_up:
            raise
    return "cleaned up"


loops = []


@app.on_worker_start
async def note_loop():
    loops.append(asyncio.get_running_loop())


def plain_wrapper(function):
    return functools.wraps(function)(lambda *args: function(*args))


@app.task(name="wrapped")
@plain_wrapper
async def wrapped(seconds: float):
    current_job().progress(1)
    await asyncio.sleep(seconds)
    return [asyncio.get_running_loop()] == loops
