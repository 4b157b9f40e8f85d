"""Deliveries for tests of the worker's decisions, made without a broker."""

import json

import pika

from broker_sched import Retry
from broker_sched.amqp.acks import Acks
from broker_sched.protocol.headers import JobHeaders
from broker_sched.tasks.definition import TaskDefinition
from broker_sched.worker.delivery import Delivery

MAX_JOB_SIZE = 10_000


def task(limits=(), max_retries=3):
    return TaskDefinition(
        name="send",
        function=lambda: None,
        queue="default",
        priority=5,
        retry=Retry(max_retries=max_retries),
        timeout=None,
        executor=None,
        executor_options={},
        limits=limits,
    )


def unread_delivery(body, priority=None, **headers):
    """`headers` are fields of `JobHeaders`."""
    method = pika.spec.Basic.Deliver(consumer_tag="consumer", delivery_tag=1)
    properties = pika.BasicProperties(priority=priority, headers=JobHeaders(**headers).to_amqp())
    return Delivery(Acks(channel=None), method, "default", properties, body)


def delivery_of(known_task, job=(), **options):
    """A delivery of a valid job, read and looked up. `job` has the fields beside its task."""
    delivery = unread_delivery(json.dumps({"task": "send", **dict(job)}).encode(), **options)
    assert delivery.read(MAX_JOB_SIZE) is None
    delivery.task = known_task
    return delivery
