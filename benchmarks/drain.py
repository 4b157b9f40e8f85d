"""How fast one worker process empties a durable priority queue of no-op jobs."""

import functools
import statistics
import time

import dramatiq
import pika

from benchmarks.rig import Rig, open_channel, until

JOBS = 50_000
ROUNDS = 5


def ours(rig, task):
    """The clock stops only when the last result is in the database."""
    rig.server()
    rig.submit(task)
    rig.start("broker_sched", "worker", "benchmarks.contenders.ours:app")
    began, _ = rig.stopwatch()
    unfinished = "SELECT EXISTS (SELECT 1 FROM jobs WHERE state IN ('queued', 'running'))"
    until(lambda: not rig.query(unfinished), pause=0.01)
    seconds = time.time() - began
    assert rig.count("succeeded") == rig.jobs
    return seconds


def with_dramatiq(rig):
    _fill(rig)
    rig.start("dramatiq", "benchmarks.contenders.with_dramatiq", "-p", "1", "-t", "1")
    began, ended = rig.stopwatch()
    return ended - began


def with_pika(rig):
    _fill(rig)
    rig.start("benchmarks.contenders.with_pika")
    began, ended = rig.stopwatch()
    return ended - began


def _fill(rig):
    """With Dramatiq's queue and messages, but faster than its one confirm at a time."""
    queue, channel = rig.namespace, open_channel(rig.url)
    arguments = {"x-max-priority": 10, "x-dead-letter-exchange": ""}
    arguments["x-dead-letter-routing-key"] = f"{queue}.XQ"
    channel.queue_declare(queue, durable=True, arguments=arguments)
    rig.callback(_delete, rig.url, [queue, f"{queue}.DQ", f"{queue}.XQ"])
    properties = pika.BasicProperties(delivery_mode=2, priority=4)
    for _ in range(rig.jobs):
        body = dramatiq.Message(queue, "noop", (), {}, {}).encode()
        channel.basic_publish("", queue, body, properties)
    until(lambda: channel.queue_declare(queue, passive=True).method.message_count == rig.jobs)
    channel.connection.close()


def _delete(url, queues):
    channel = open_channel(url)
    for queue in queues:
        channel.queue_delete(queue)
    channel.connection.close()


CONTENDERS = {
    "broker-sched, def": functools.partial(ours, task="noop"),
    "broker-sched, async def": functools.partial(ours, task="noop.async"),
    "Dramatiq": with_dramatiq,
    "bare pika loop": with_pika,
}


def run(url):
    rates = {name: [] for name in CONTENDERS}
    for _ in range(ROUNDS):
        for name, measure in CONTENDERS.items():
            with Rig(url, JOBS) as rig:
                rates[name].append(JOBS / measure(rig))
    print(f"{JOBS:,} jobs, median of {ROUNDS} rounds in turn; Dramatiq {dramatiq.__version__}")
    for name, measured in rates.items():
        median = statistics.median(measured)
        spread = f"({min(measured):,.0f} to {max(measured):,.0f})"
        ratio = median / statistics.median(rates["Dramatiq"])
        print(f"{name:<26}{median:>8,.0f} jobs/s  {spread:<22}{ratio:.2f}x Dramatiq")
