"""One measurement of one contender. Each returns its figures by name."""

import re
import shutil
import statistics
import subprocess
import sys
import uuid

import psutil

from benchmarks.harness import open_channel, peak_megabytes, until
from tests.support.ports import free_port

OURS = "ours"

_ID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


def drain(rig, contender, task="noop"):
    _fill(rig, contender, task)
    family = psutil.Process(rig.worker(contender, task).pid)
    began, ended = rig.stopwatch()
    ended = rig.all_recorded() if contender == OURS else ended
    processes = [family, *family.children(recursive=True)]
    return {
        "jobs/s": rig.jobs / (ended - began),
        "MB": max(peak_megabytes(process.pid) for process in processes),
    }


def naps(rig, contender):
    _fill(rig, contender, "nap")
    rig.worker(contender, "nap")
    began, ended = rig.stopwatch()
    return {"ms": (ended - began) * 1000}


def publish_to_finish(rig, contender):
    task = "noop_async" if contender == "with_taskiq" else "noop"
    _serve(rig, contender)
    rig.idle_worker(contender, task)
    began, _ = rig.play(contender, "bulk", task)
    _, ended = rig.stopwatch()
    return {"jobs/s": rig.jobs / ((rig.all_recorded() if contender == OURS else ended) - began)}


def submit(rig, contender, how):
    _serve(rig, contender)
    began, ended = rig.play(contender, how, "noop")
    return {"jobs/s": rig.jobs / (ended - began)}


def latency(rig, contender):
    _serve(rig, contender)
    rig.idle_worker(contender, "stamp")
    rig.play(contender, "idle", "stamp")
    cuts = statistics.quantiles(rig.stopwatch(), n=100)
    return {"ms at p50": cuts[49] * 1000, "ms at p99": cuts[98] * 1000}


def fan_out(rig, contender):
    _serve(rig, contender)
    if contender != OURS:
        rig.env["BENCH_REDIS"] = _redis(rig)
    rig.idle_worker(contender)
    began, ended = rig.play(contender, "fan_out", "nothing")
    return {"ms": (ended - began) * 1000}


def _serve(rig, contender):
    if contender == OURS:
        rig.server()


def _fill(rig, contender, task):
    """A peer submits one job, which is copied with new ids: far quicker than its own submit."""
    if contender == OURS:
        rig.server()
        rig.submit(task)
        return
    rig.play(contender, "sample", task)
    queue, channel = rig.namespace, open_channel(rig.url)
    _, properties, body = channel.basic_get(queue, auto_ack=True)
    headers = properties.headers or {}
    for _ in range(rig.jobs):
        new = str(uuid.uuid4())
        properties.headers = {
            name: _ID.sub(new, value) if isinstance(value, str) else value
            for name, value in headers.items()
        } or None
        channel.basic_publish("", queue, _ID.sub(new, body.decode()), properties)
    until(lambda: channel.queue_declare(queue, passive=True).method.message_count == rig.jobs)
    channel.connection.close()


def _redis(rig):
    if not shutil.which("redis-server"):
        sys.exit("Celery's chord needs redis-server on PATH")
    port = str(free_port())
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    process = rig.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    rig.callback(process.terminate)
    next(line for line in process.stdout if "Ready to accept" in line)
    return f"redis://127.0.0.1:{port}"
