"""Dramatiq at its best for no-op jobs: one thread, and a prefetch of 256."""

import os

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker

from benchmarks.contenders.stopwatch import tick

broker = RabbitmqBroker(url=os.environ["BROKER_SCHED_URL"], confirm_delivery=True, max_priority=10)
dramatiq.set_broker(broker)


@dramatiq.actor(queue_name=os.environ["BROKER_SCHED_NAMESPACE"])
def noop():
    tick()
