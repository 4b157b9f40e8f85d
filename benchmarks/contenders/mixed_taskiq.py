"""Taskiq at its best for priorities: `async def` on uvloop, and no prefetch beyond the slots."""

import asyncio
import functools
import threading

import uvloop
from taskiq import SmartRetryMiddleware
from taskiq_aio_pika import AioPikaBroker, Exchange, Queue, QueueType

from benchmarks.contenders import mixed_job
from benchmarks.contenders.mixed_plan import RETRY_SECONDS, SLOTS
from benchmarks.contenders.stopwatch import QUEUE, URL

broker = AioPikaBroker(
    URL,
    qos=SLOTS,
    exchange=Exchange(name=QUEUE),
    task_queues=[Queue(name=QUEUE, type=QueueType.CLASSIC, max_priority=10)],
    delay_queue=Queue(name=f"{QUEUE}.DQ", type=QueueType.CLASSIC),
    dead_letter_queue=Queue(name=f"{QUEUE}.XQ", type=QueueType.CLASSIC),
).with_middlewares(SmartRetryMiddleware(default_delay=RETRY_SECONDS))


@broker.task("work", retry_on_error=True, max_retries=2)  # That counts the first attempt.
async def work(*args):
    await mixed_job.work_async(*args)


def worker(task):
    options = f"--workers 1 --ack-type when_executed --max-async-tasks {SLOTS}"
    return f"taskiq worker {__name__}:broker {options} --log-level WARNING --no-parse"


@functools.cache
def _loop():
    loop = uvloop.new_event_loop()
    loop.run_until_complete(broker.startup())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def submit(args, priority, delay):
    labels = {"priority": priority} | ({"delay": delay} if delay else {})
    sending = work.kicker().with_labels(**labels).kiq(*args)
    asyncio.run_coroutine_threadsafe(sending, _loop()).result()
