"""What our own parts cost, and how they scale."""

import json
import shlex
import statistics
import subprocess
import sys
import time

import pika
import psutil

from benchmarks import races
from benchmarks.harness import Rig, open_channel, until
from benchmarks.peers import ROUNDS
from tests.support.httpd import Httpd
from tests.support.postgres import Postgres

JOBS = 30_000


def overhead(url):
    """Processor time for each no-op job, from its submit to its record."""
    with Rig(url, JOBS) as rig:
        server = psutil.Process(rig.server().pid)
        (worker,) = psutil.Process(rig.idle_worker().pid).children()
        parts = {"client": psutil.Process(), "worker": worker, "server": server}
        before = {name: sum(process.cpu_times()[:2]) for name, process in parts.items()}
        rig.client.submit_many([{"task": "noop"}] * JOBS)
        rig.stopwatch()
        rig.all_recorded()
        for name, process in parts.items():
            spent = sum(process.cpu_times()[:2]) - before[name]
            print(f"{name}: {spent / JOBS * 1e6:.0f} µs of processor time a job")


def confirm(url):
    """Where the time of one confirmed submit goes. Each way adds a part to the one before."""

    def rate(*, is_copied=True, has_server=True, is_ours=False):
        with Rig(url, 1_000) as rig:
            rig.client.submit("nothing")  # It declares.
            if has_server:
                rig.server()
            rig.callback((channel := open_channel(url)).connection.close)
            channel.confirm_delivery()
            exchange = f"{rig.namespace}.{'jobs' if is_copied else 'route'}"
            properties = pika.BasicProperties(delivery_mode=2, priority=4)
            began = time.perf_counter()
            for n in range(rig.jobs):
                if is_ours:
                    rig.client.submit("noop")
                else:
                    body = json.dumps({"task": "noop", "id": str(n)})
                    channel.basic_publish(exchange, "default", body, properties)
            return rig.jobs / (time.perf_counter() - began)

    _compare(
        {
            "bare pika": lambda: rate(is_copied=False, has_server=False),
            "+ the copy": lambda: rate(has_server=False),
            "+ a server": rate,
            "+ our client": lambda: rate(is_ours=True),
        }
    )


def tracker(url):
    """A server starts on a backlog of copies and events, with nothing else running."""

    def rate(**settings):
        with Rig(url, JOBS, **settings) as rig:
            (first := rig.server()).terminate()  # It has made the tables.
            first.wait()
            rig.client.submit_many([{"task": "noop"}] * JOBS)
            rig.worker()
            rig.stopwatch()
            rig.start("broker_sched", "server")
            until(lambda: rig.query("SELECT max(seq) FROM jobs"), pause=0.005)
            began = time.time()
            until(lambda: rig.count("succeeded") == JOBS, pause=0.05)
            return JOBS / (time.time() - began)

    with Postgres() as postgres:
        _compare({"SQLite": rate, "PostgreSQL": lambda: rate(database_url=postgres.new_database())})


def quorum(url):
    def rate(queue_type):
        with Rig(url, JOBS, queue_type=queue_type) as rig:
            return races.publish_to_finish(rig, races.OURS)["jobs/s"]

    print("publish to finish, on one node")
    _compare({"classic": lambda: rate("classic"), "quorum": lambda: rate("quorum")})


def tracing(url):
    def rate(**variables):
        with Rig(url, JOBS // 3) as rig:
            rig.env |= {f"OTEL_{name}": value for name, value in variables.items()}
            return races.publish_to_finish(rig, races.OURS)["jobs/s"]

    print("publish to finish, exporting to a collector that discards")
    with Httpd() as collector:
        on = {"EXPORTER_OTLP_ENDPOINT": collector.url}
        few = {"TRACES_SAMPLER": "parentbased_traceidratio", "TRACES_SAMPLER_ARG": "0.01"}
        _compare({"off": rate, "1% sampled": lambda: rate(**on, **few), "all": lambda: rate(**on)})
        assert collector.requests


def scaling(url):
    """Jobs of 100 ms, enough for 8 s."""
    rates = {}
    for count in (1, 2, 4, 8):
        with Rig(url, count * 640) as rig:
            rig.server()
            for _ in range(count):
                rig.worker()
            until(lambda n=count: len(rig.client.request("workers.list")["workers"]) == n)
            began = time.time()
            rig.client.submit_many([{"task": "sleep", "args": [0.1]}] * rig.jobs)
            rates[count] = rig.jobs / (rig.all_recorded() - began)
        linear = rates[count] / count / rates[1]
        print(f"{count} workers: {rates[count]:,.0f} jobs/s, {linear:.1%} of linear", flush=True)


def help_text(url):
    def seconds(*args):
        began = time.perf_counter()
        subprocess.run([sys.executable, *args], check=True, capture_output=True)
        return time.perf_counter() - began

    for args in (
        ["-c", ""],
        ["-m", "broker_sched", "--help"],
        ["-m", "broker_sched", "jobs", "--help"],
    ):
        middle = statistics.median(seconds(*args) for _ in range(9))
        print(f"{middle:.3f} s for python {shlex.join(args)}")


def _compare(ways):
    rounds = [[measure() for measure in ways.values()] for _ in range(ROUNDS)]
    rates = dict(zip(ways, zip(*rounds, strict=True), strict=True))
    first = statistics.median(next(iter(rates.values())))
    for name, values in rates.items():
        middle, spread = statistics.median(values), f"{min(values):,.0f} to {max(values):,.0f}"
        print(f"  {name:<12}{middle:>8,.0f} jobs/s ({spread}), {middle / first:.2f}x", flush=True)
