"""The races. Each function measures one contender once, and returns its figures by unit."""

import re
import statistics
import time
import uuid

import psutil

from benchmarks.harness import open_channel, peak_megabytes, until
from tests.support.redis import redis_url

OURS = "ours"

_ID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


def drain(harness, contender, task="noop"):
    fill(harness, contender, task)
    main_process = psutil.Process(harness.worker(contender, task).pid)
    began, ended = harness.stopwatch()
    if contender == OURS:
        ended = harness.until_recorded()
    processes = [main_process, *main_process.children(recursive=True)]
    return {
        "jobs/s": harness.jobs / (ended - began),
        "MB": max(peak_megabytes(process.pid) for process in processes),
    }


def naps(harness, contender):
    fill(harness, contender, "nap")
    harness.worker(contender, "nap")
    began, ended = harness.stopwatch()
    return {"ms": (ended - began) * 1000}


def publish_to_finish(harness, contender):
    task = "noop_async" if contender == "with_taskiq" else "noop"
    _start_server_if_ours(harness, contender)
    harness.idle_worker(contender, task)
    began, _ = harness.run_client(contender, "bulk", task)
    _, ended = harness.stopwatch()
    if contender == OURS:
        ended = harness.until_recorded()
    return {"jobs/s": harness.jobs / (ended - began)}


def tracker_ceiling(harness, contender):
    """A server starts on a backlog of copies and events, with nothing else running."""
    first = harness.server()  # Only to make the tables.
    first.terminate()
    first.wait()
    harness.run_client(contender, "bulk", "noop")
    harness.worker()
    harness.stopwatch()
    harness.start("broker_sched", "server")
    until(lambda: harness.query("SELECT max(seq) FROM jobs"), pause=0.005)
    began = time.time()
    return {"jobs/s": harness.jobs / (harness.until_recorded() - began)}


def submit(harness, contender, how):
    _start_server_if_ours(harness, contender)
    began, ended = harness.run_client(contender, how, "noop")
    return {"jobs/s": harness.jobs / (ended - began)}


def latency(harness, contender):
    _start_server_if_ours(harness, contender)
    harness.idle_worker(contender, "stamp")
    harness.run_client(contender, "idle", "stamp")
    return _percentiles(harness.stopwatch())


def result(harness, contender):
    _start_with_results(harness, contender)
    return _percentiles(harness.run_client(contender, "call", "nothing"))


def _percentiles(seconds):
    percentiles = statistics.quantiles(seconds, n=100)
    return {"ms at p50": percentiles[49] * 1000, "ms at p99": percentiles[98] * 1000}


def chain(harness, contender):
    _start_with_results(harness, contender)
    began, ended = harness.run_client(contender, "chain", "nothing")
    return {"jobs/s": harness.jobs / (ended - began)}


def fan_out(harness, contender):
    _start_with_results(harness, contender)
    began, ended = harness.run_client(contender, "fan_out", "nothing")
    return {"ms": (ended - began) * 1000}


def _start_with_results(harness, contender):
    """Starts a worker, and what keeps its results."""
    if contender == OURS:
        harness.server()
    else:
        harness.env["BENCH_REDIS"] = harness.enter_context(redis_url())
    harness.idle_worker(contender)


def _start_server_if_ours(harness, contender):
    if contender == OURS:
        harness.server()


def fill(harness, contender, task):
    """Fills the contender's queue.

    A peer submits one job, which is copied with new ids: that is far quicker than its own submit.
    """
    if contender == OURS:
        harness.server()
        harness.run_client(contender, "bulk", task)
        # The client submits one more job, to connect.
        until(lambda: harness.count("queued") == harness.jobs + 1, pause=0.2)
        return
    harness.run_client(contender, "sample", task)
    queue = harness.namespace
    channel = open_channel(harness.url)
    _, properties, body = channel.basic_get(queue, auto_ack=True)
    headers = properties.headers or {}
    for _ in range(harness.jobs):
        new = str(uuid.uuid4())
        properties.headers = {
            name: _ID.sub(new, value) if isinstance(value, str) else value
            for name, value in headers.items()
        } or None
        channel.basic_publish("", queue, _ID.sub(new, body.decode()), properties)
    until(lambda: channel.queue_declare(queue, passive=True).method.message_count == harness.jobs)
    channel.connection.close()
