"""What our own parts cost, and how they scale."""

import json
import shlex
import statistics
import subprocess
import sys
import time

import pika
import psutil
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks import races
from benchmarks.harness import Harness, open_channel, until
from benchmarks.peers import ROUNDS
from tests.support.httpd import Httpd
from tests.support.postgres import Postgres

JOBS = 30_000


def overhead(url):
    """Processor time for each no-op job, from its submit to its record."""
    with Harness(url, JOBS) as harness:
        server = psutil.Process(harness.server().pid)
        (worker,) = psutil.Process(harness.idle_worker().pid).children()
        parts = {"client": psutil.Process(), "worker": worker, "server": server}
        before = {name: sum(process.cpu_times()[:2]) for name, process in parts.items()}
        harness.client.submit_many([{"task": "noop"}] * JOBS)
        harness.stopwatch()
        harness.until_recorded()
        for name, process in parts.items():
            spent = sum(process.cpu_times()[:2]) - before[name]
            print(f"{name}: {spent / JOBS * 1e6:.0f} µs of processor time a job")


def confirm(url):
    """Where the time of one confirmed submit goes. Each variant adds a part to the one before."""

    def rate(*, is_copied=True, has_server=True, is_ours=False):
        with Harness(url, 1_000) as harness:
            harness.client.submit("nothing")  # The first submit declares the topology.
            if has_server:
                harness.server()
            channel = open_channel(url)
            harness.callback(channel.connection.close)
            channel.confirm_delivery()
            exchange = f"{harness.namespace}.{'jobs' if is_copied else 'route'}"
            properties = pika.BasicProperties(delivery_mode=2, priority=4)
            began = time.perf_counter()
            for n in range(harness.jobs):
                if is_ours:
                    harness.client.submit("noop")
                else:
                    body = json.dumps({"task": "noop", "id": str(n)})
                    channel.basic_publish(exchange, "default", body, properties)
            return harness.jobs / (time.perf_counter() - began)

    _compare(
        {
            "bare pika": lambda: rate(is_copied=False, has_server=False),
            "+ the copy": lambda: rate(has_server=False),
            "+ a server": rate,
            "+ our client": lambda: rate(is_ours=True),
        }
    )


def tracker(url):
    def rate(**settings):
        with Harness(url, JOBS, **settings) as harness:
            return races.tracker_ceiling(harness, races.OURS)["jobs/s"]

    with Postgres() as postgres:
        _compare({"SQLite": rate, "PostgreSQL": lambda: rate(database_url=postgres.new_database())})


def quorum(url):
    def rate(queue_type):
        with Harness(url, JOBS, queue_type=queue_type) as harness:
            return races.publish_to_finish(harness, races.OURS)["jobs/s"]

    print("publish to finish, on one node")
    _compare({"classic": lambda: rate("classic"), "quorum": lambda: rate("quorum")})


def tracing(url):
    def rate(**variables):
        with Harness(url, JOBS // 3) as harness:
            harness.env |= {f"OTEL_{name}": value for name, value in variables.items()}
            collector.requests.clear()
            harness.server()
            worker = harness.idle_worker()
            began, _ = harness.run_client(races.OURS, "bulk", "noop")
            harness.stopwatch()
            jobs_a_second = harness.jobs / (harness.until_recorded() - began)
            worker.terminate()  # It sends its last spans as it stops.
            worker.wait()
            if variables:
                spans = spans_in(collector.requests)
                print(f"  {spans:,} spans arrived for {harness.jobs:,} jobs", flush=True)
            return jobs_a_second

    def spans_in(requests):
        """Counts those of the timed jobs, of which a sampled one has three."""
        batches = [ExportTraceServiceRequest.FromString(request.body) for request in requests]
        return sum(
            span.name == "noop" or any(a.value.string_value == "noop" for a in span.attributes)
            for batch in batches
            for resource in batch.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        )

    print("publish to finish, exporting to a collector that only keeps the bytes")
    with Httpd() as collector:
        on = {"EXPORTER_OTLP_ENDPOINT": collector.url}
        few = {"TRACES_SAMPLER": "parentbased_traceidratio", "TRACES_SAMPLER_ARG": "0.01"}
        _compare({"off": rate, "1% sampled": lambda: rate(**on, **few), "all": lambda: rate(**on)})


def scaling(url):
    """Jobs of 100 ms, enough for 8 s."""
    rates = {}
    for count in (1, 2, 4, 8):
        with Harness(url, count * 640) as harness:
            harness.server()
            for _ in range(count):
                harness.worker()
            until(lambda n=count: len(harness.client.request("workers.list")["workers"]) == n)
            began = time.time()
            harness.client.submit_many([{"task": "sleep", "args": [0.1]}] * harness.jobs)
            rates[count] = harness.jobs / (harness.until_recorded() - began)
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
        median = statistics.median(seconds(*args) for _ in range(9))
        print(f"{median:.3f} s for python {shlex.join(args)}")


def _compare(variants):
    """Measures the variants in turn, and prints each one's rate against the first's."""
    rates = {name: [] for name in variants}
    for _ in range(ROUNDS):
        for name, measure in variants.items():
            rates[name].append(measure())
    first = statistics.median(next(iter(rates.values())))
    for name, values in rates.items():
        median = statistics.median(values)
        spread = f"{min(values):,.0f} to {max(values):,.0f}"
        print(f"  {name:<12}{median:>8,.0f} jobs/s ({spread}), {median / first:.2f}x", flush=True)
