"""`make bench`, or `make bench ONLY=drain`. Run nothing else on the machine meanwhile."""

import contextlib
import functools
import os
import platform
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    adoption,
    batches,
    bounded,
    browse,
    chart,
    costs,
    durable,
    fairness,
    memory,
    migration,
    mixed,
    outbox,
    peers,
    release,
    servers,
    soak,
    waiting,
    worker_health,
)
from broker_sched.local.broker import LocalBroker

BENCHMARKS = {
    **{name: functools.partial(peers.run, race) for name, race in peers.RACES.items()},
    "mixed": mixed.run,
    "overhead": costs.overhead,
    "confirm": costs.confirm,
    "tracker": costs.tracker,
    "quorum": costs.quorum,
    "tracing": costs.tracing,
    "scaling": costs.scaling,
    "memory": memory.run,
    "leak": worker_health.leak,
    "probe": worker_health.probe,
    "browse": browse.run,
    "help": costs.help_text,
    "timed": waiting.timed,
    "cron": waiting.cron,
    "workflows": waiting.workflows,
    "largest": waiting.largest,
    "bounded": bounded.run,
    "migration": migration.run,
    "outbox": outbox.run,
    "fairness": fairness.run,
    "celery": adoption.run,
    "batches": batches.run,
    "durable": durable.run,
    "sleepers": durable.sleepers,
    "servers": servers.run,
    "release": release.run,
    "release-chain": release.run_chain,
    "release-postgres": release.run_on_postgres,
    "soak": soak.run,
}


def main(names):
    if unknown := set(names) - BENCHMARKS.keys():
        sys.exit(f"unknown benchmark {unknown.pop()!r}; expected: {', '.join(BENCHMARKS)}")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = os.environ.get("BROKER_SCHED_URL") or stack.enter_context(LocalBroker(folder)).url
        print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {platform.machine()}")
        for name in names or BENCHMARKS:
            print(f"\n== {name}", flush=True)
            BENCHMARKS[name](url)
    if path := os.environ.get("CHART"):
        chart.draw(path)


main(sys.argv[1:])
