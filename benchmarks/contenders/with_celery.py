"""Celery at its best for short jobs: the solo pool, a prefetch of 256, and no gossip or events."""

import os

from celery import Celery, chord
from kombu import Exchange, Queue

from benchmarks.contenders import stopwatch
from benchmarks.contenders.stopwatch import QUEUE
from benchmarks.contenders.threaded import in_threads

_REDIS = os.environ.get("BENCH_REDIS")

app = Celery(broker=stopwatch.URL, backend=_REDIS)
app.conf.update(
    broker_transport_options={"confirm_publish": True},
    task_acks_late=True,
    task_ignore_result=not _REDIS,
    task_queues=[Queue(QUEUE, Exchange(QUEUE), QUEUE, queue_arguments={"x-max-priority": 10})],
    task_default_queue=QUEUE,
    task_default_priority=4,
    worker_prefetch_multiplier=256,
    worker_enable_remote_control=False,
)


def nothing(*args):
    pass


_functions = {"noop": stopwatch.count_job, "in_child": stopwatch.count_in_any_process}
_functions |= {f.__name__: f for f in (nothing, stopwatch.stamp, stopwatch.ready)}
_tasks = {name: app.task(function, name=name) for name, function in _functions.items()}


def worker(task):
    quiet = "--without-gossip --without-mingle --without-heartbeat --loglevel warning"
    pool = "prefork" if task == "in_child" else "solo --concurrency 1"
    return f"celery -A {__name__} worker --pool {pool} {quiet}"


def submit(task, *args):
    _tasks[task].apply_async(args)


def call(task):
    _tasks[task].apply_async().get(10)


submit_many = in_threads(submit)


def fan_out(width):
    task = _tasks["nothing"]
    chord(task.s(item) for item in range(width))(task.s()).get(120)
