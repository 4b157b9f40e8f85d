"""The ceiling: parse, call and acknowledge in batches, with no scheduler at all."""

import json
import os

from benchmarks.contenders.stopwatch import tick
from benchmarks.rig import open_channel


def on_message(channel, method, _, body):
    json.loads(body)
    tick()
    if method.delivery_tag % 64 == 0:
        channel.basic_ack(method.delivery_tag, multiple=True)


channel = open_channel(os.environ["BROKER_SCHED_URL"])
channel.basic_qos(prefetch_count=256)
channel.basic_consume(os.environ["BROKER_SCHED_NAMESPACE"], on_message)
channel.start_consuming()
