"""Dramatiq at its best for priorities: a thread for each slot, and no prefetch beyond those."""

import os

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker

from benchmarks.contenders import mixed_job
from benchmarks.contenders.mixed_plan import RETRY_SECONDS, SLOTS
from benchmarks.contenders.stopwatch import QUEUE, URL

broker = RabbitmqBroker(url=URL, confirm_delivery=True, max_priority=10)
dramatiq.set_broker(broker)


@dramatiq.actor(queue_name=QUEUE, max_retries=1)
def work(*args):
    try:
        mixed_job.work(*args)
    except mixed_job.FirstAttempt:
        # Its own backoff always has jitter, of up to a factor of two.
        raise dramatiq.Retry(delay=RETRY_SECONDS * 1000) from None


def worker(task):
    os.environ.update(dramatiq_queue_prefetch=str(SLOTS), dramatiq_worker_timeout="50")
    return f"dramatiq {__name__} --processes 1 --threads {SLOTS}"


def submit(args, priority, delay):
    work.send_with_options(args=args, broker_priority=priority, delay=round(delay * 1000) or None)
