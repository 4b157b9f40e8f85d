"""Dramatiq at its best for short jobs: one thread, and a prefetch of 256."""

import os

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.middleware import AsyncIO

from benchmarks.contenders import stopwatch
from benchmarks.contenders.threaded import in_threads

broker = RabbitmqBroker(url=stopwatch.URL, confirm_delivery=True, max_priority=10)
broker.add_middleware(AsyncIO())
dramatiq.set_broker(broker)


async def noop_async():
    stopwatch.count_job()


_functions = {"noop": stopwatch.count_job, "noop_async": noop_async, "nothing": lambda: None}
_functions |= {f.__name__: f for f in (stopwatch.nap, stopwatch.stamp, stopwatch.ready)}
_actors = {
    name: dramatiq.actor(function, actor_name=name, queue_name=stopwatch.QUEUE)
    for name, function in _functions.items()
}


def worker(task):
    threads = 1000 if task == "nap" else 1
    os.environ["dramatiq_queue_prefetch"] = str(max(threads, 256))  # noqa: SIM112
    return f"dramatiq {__name__} --processes 1 --threads {threads}"


def submit(task, *args):
    _actors[task].send_with_options(args=args, broker_priority=4)


submit_many = in_threads(submit)
