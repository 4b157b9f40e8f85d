"""Unchanged Celery tasks on our worker, with every job recorded, and on Celery's own pools."""

import statistics
import time

from benchmarks import races
from benchmarks.harness import ROOT, Harness, open_channel, until
from benchmarks.peers import ROUNDS

JOBS = 20_000
_CELERY = "celery -A benchmarks.contenders.with_celery worker"
_QUIET = "--without-gossip --without-mingle --without-heartbeat"
WORKERS = {
    "adopted": "broker_sched worker benchmarks.contenders.adopted:app",
    "Celery, default pool": f"{_CELERY} --prefetch-multiplier 4",
    "Celery, prefork, prefetch 256": f"{_CELERY} {_QUIET}",
    "Celery, solo, prefetch 256": f"{_CELERY} {_QUIET} --pool solo --concurrency 1",
}


def run(url):
    rates = {name: [] for name in WORKERS}
    for _ in range(ROUNDS):
        for name, command in WORKERS.items():
            with Harness(url, JOBS) as harness:
                rates[name].append(_drain(harness, command, is_recorded=name == "adopted"))
    print(f"drain of {JOBS:,} no-op Celery tasks, in jobs/s; median and range of {ROUNDS}")
    ours = statistics.median(rates["adopted"])
    for name, values in rates.items():
        median, spread = statistics.median(values), f"({min(values):,.0f} to {max(values):,.0f})"
        print(f"  {name:<32}{median:>7,.0f}  {spread:<20}adopted is {ours / median:.2f}x")


def _drain(harness, command, *, is_recorded):
    """The pool's processes share no stopwatch, so this watches the queue from outside."""
    harness.env |= {"PYTHONPATH": str(ROOT / "plugins/celery"), "C_FORCE_ROOT": "1"}
    channel = open_channel(harness.url)
    harness.callback(channel.connection.close)
    harness.callback(channel.queue_delete, f"{harness.namespace}.queue.{harness.namespace}")
    races.fill(harness, "with_celery", "nothing")
    if is_recorded:
        harness.server()
    harness.start(*command.split())

    def waiting():
        return channel.queue_declare(harness.namespace, passive=True).method.message_count

    until(lambda: waiting() < JOBS, pause=0.02)
    began = time.time()
    until(lambda: not waiting(), pause=0.05)
    # Celery still holds its prefetch then, which counts in its favour.
    return JOBS / ((harness.until_recorded() if is_recorded else time.time()) - began)
