"""`make bench`, or `make bench ONLY=drain`. Run nothing else on the machine meanwhile."""

import contextlib
import os
import platform
import sys
import tempfile
from pathlib import Path

from benchmarks import drain, memory, waiting
from broker_sched.local.broker import LocalBroker

BENCHMARKS = {
    "drain": drain.run,
    "memory": memory.run,
    "timed": waiting.timed,
    "cron": waiting.cron,
    "workflows": waiting.workflows,
    "largest": waiting.largest,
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


main(sys.argv[1:])
