"""No scheduler at all: parse, call, and acknowledge in batches. It confirms one job at a time."""

import functools
import json
import uuid

import pika

from benchmarks.contenders import stopwatch
from benchmarks.contenders.stopwatch import QUEUE
from benchmarks.harness import open_channel

_TASKS = {"noop": stopwatch.count_job, "stamp": stopwatch.stamp, "ready": stopwatch.ready}
_PROPERTIES = pika.BasicProperties(delivery_mode=2, priority=4)


@functools.cache
def _channel():
    channel = open_channel(stopwatch.URL)
    channel.queue_declare(QUEUE, durable=True, arguments={"x-max-priority": 10})
    channel.confirm_delivery()
    return channel


def worker(task):
    return __name__


def submit(task, *args):
    body = json.dumps({"id": str(uuid.uuid4()), "task": task, "args": args})
    _channel().basic_publish("", QUEUE, body, _PROPERTIES)


def _on_message(channel, method, _, body):
    job = json.loads(body)
    if task := _TASKS.get(job["task"]):
        task(*job["args"])
    if method.delivery_tag % 64 == 0:
        channel.basic_ack(method.delivery_tag, multiple=True)


if __name__ == "__main__":
    _channel().basic_qos(prefetch_count=256)
    _channel().basic_consume(QUEUE, _on_message)
    _channel().start_consuming()
