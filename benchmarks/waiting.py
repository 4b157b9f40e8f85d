"""Timed jobs, schedules and workflows, each at two sizes to show how its cost grows."""

import statistics
import time
from datetime import UTC, datetime

import psutil

from benchmarks.harness import Harness, open_channel, peak_megabytes, until
from broker_sched import InvalidJob
from broker_sched.model.workflow import MOST_STEPS

PROBES = 500
ROUNDS = 3


def _start_worker(harness):
    harness.worker()
    harness.client.submit("nothing").result(60)


def timed(url):
    for jobs in (100_000, 1_000_000):
        with Harness(url, jobs) as harness:
            server = psutil.Process(harness.server().pid)
            harness.submit("nothing", "scheduled", delay=86_400)
            _start_worker(harness)
            busy = sum(server.cpu_times()[:2])
            time.sleep(5)
            idle_share = (sum(server.cpu_times()[:2]) - busy) / 5
            first = time.time() + 2
            times = [datetime.fromtimestamp(first + n * 0.0231, UTC) for n in range(PROBES)]
            probes = harness.client.submit_many({"task": "nothing", "run_at": t} for t in times)
            time.sleep(times[-1].timestamp() + 1 - time.time())
            late = [
                (s.started_at - s.run_at).total_seconds() * 1000
                for s in (p.status() for p in probes)
            ]
            print(
                f"{jobs:>9,} scheduled: server {peak_megabytes(server.pid):.0f} MB and "
                f"{idle_share:.1%} of a core; a due job starts {min(late):.1f} ms late at least, "
                f"{statistics.median(late):.1f} at p50, "
                f"{statistics.quantiles(late, n=100)[-1]:.1f} at p99",
                flush=True,
            )


def cron(url):
    for count in (1_000, 10_000):
        with Harness(url, count) as harness:
            harness.server()
            tick = int(time.time()) + 6
            when = f"{datetime.fromtimestamp(tick, UTC):%S %M %H} * * *"
            schedules = [
                {"name": f"s{n}", "cron": when, "job": {"task": "nothing"}} for n in range(count)
            ]
            harness.client.request("schedules.sync", {"app": "bench", "schedules": schedules})
            assert time.time() < tick
            channel, queue = open_channel(url), f"{harness.namespace}.queue.default"
            declare = channel.queue_declare
            until(lambda: declare(queue, passive=True).method.message_count == count, pause=0.02)  # noqa: B023
            print(f"{count:>9,} schedules due at once are published in {time.time() - tick:.2f} s")
            channel.connection.close()


def workflows(url):
    with Harness(url, 0) as harness:
        harness.server()
        _start_worker(harness)
        for width in (1_000, 10_000):
            fan = {"task": "nothing", "for_each": list(range(width))}
            steps = {"fan": fan, "join": {"task": "nothing", "args": [{"$result": "fan"}]}}
            rounds = [
                (_time_plain_jobs(harness, width), _time_run(harness, steps)) for _ in range(ROUNDS)
            ]
            plain, fanned = (
                width / statistics.median(seconds) for seconds in zip(*rounds, strict=True)
            )
            print(
                f"{width:>9,}-way fan-out and join: {fanned:,.0f} jobs/s, "
                f"{fanned / plain:.2f}x plain jobs ({plain:,.0f}/s)"
            )
        for length in (100, 1_000):
            steps = {
                str(n): {"task": "nothing", "after": [str(n - 1)] * bool(n)} for n in range(length)
            }
            seconds = statistics.median(_time_run(harness, steps) for _ in range(ROUNDS))
            print(f"{length:>9,}-step chain: {seconds / length * 1000:.1f} ms a step", flush=True)


def largest(url):
    for count in (MOST_STEPS // 10, MOST_STEPS, MOST_STEPS + 1):
        with Harness(url, 0) as harness:
            server = harness.server()
            _start_worker(harness)
            steps = {
                str(n): {"task": "nothing", "after": [str(n // 10)] * bool(n)} for n in range(count)
            }
            began = time.time()
            try:
                harness.client.submit_run({"name": "tree", "steps": steps})
            except InvalidJob:
                print(f"{count:>9,} steps: refused in {time.time() - began:.1f} s")
                continue
            stored = time.time() - began
            until(lambda harness=harness: harness.query("SELECT finished_at FROM runs"), pause=0.1)
            assert harness.query("SELECT state FROM runs") == "succeeded"
            print(
                f"{count:>9,} steps: stored in {stored:.1f} s, finished in "
                f"{time.time() - began:.1f} s; server {peak_megabytes(server.pid):.0f} MB",
                flush=True,
            )


def _time_plain_jobs(harness, count):
    began, done = time.time(), harness.count("succeeded")
    harness.client.submit_many([{"task": "nothing", "args": [n]} for n in range(count)])[-1].result(
        120
    )
    until(lambda: harness.count("succeeded") == done + count, pause=0.01)
    return time.time() - began


def _time_run(harness, steps):
    began = time.time()
    run = harness.client.submit_run({"name": "bench", "steps": steps})
    status = harness.client.request("runs.get", {"id": run.id, "wait": 60, "limit": 0}, timeout=90)
    assert status["state"] == "succeeded"
    return time.time() - began
