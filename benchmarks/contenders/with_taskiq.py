"""Taskiq at its best for short jobs: uvloop, a classic queue, and a prefetch of 256."""

import asyncio
import os

import uvloop
from taskiq_aio_pika import AioPikaBroker, Exchange, Queue, QueueType

from benchmarks.contenders import stopwatch
from benchmarks.contenders.stopwatch import QUEUE

_IN_FLIGHT = 256

broker = AioPikaBroker(
    stopwatch.URL,
    qos=int(os.environ.get("BENCH_PREFETCH", 0)),
    exchange=Exchange(name=QUEUE),
    task_queues=[Queue(name=QUEUE, type=QueueType.CLASSIC, max_priority=10)],
    dead_letter_queue=Queue(name=f"{QUEUE}.XQ", type=QueueType.CLASSIC),
)
_runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)


def noop():
    stopwatch.count_job()


async def noop_async():
    stopwatch.count_job()


async def nothing():
    pass


async def stamp(submitted_at):
    stopwatch.stamp(submitted_at)


_tasks = {
    function.__name__: broker.register_task(function, function.__name__, priority=4)
    for function in (noop, noop_async, nothing, stamp, stopwatch.nap, stopwatch.ready)
}


def worker(task):
    held = os.environ["BENCH_PREFETCH"] = "1000" if task == "nap" else "256"
    options = f"--max-async-tasks {held} --max-prefetch {held} --max-threadpool-threads 1"
    quiet = "--log-level WARNING --no-parse"
    return f"taskiq worker {__name__}:broker --workers 1 --ack-type when_executed {options} {quiet}"


def submit(task, *args):
    if broker.write_channel is None:
        _runner.run(broker.startup())
    _runner.get_loop().run_until_complete(_tasks[task].kiq(*args))


def submit_many(task, count):
    async def share(index):
        for _ in range(index, count, _IN_FLIGHT):
            await _tasks[task].kiq()

    async def together():
        await asyncio.gather(*map(share, range(_IN_FLIGHT)))

    _runner.run(together())
