"""A worker's memory must not depend on the length of its queue."""

import psutil

from benchmarks.harness import Harness, peak_megabytes, until


def run(url):
    for jobs in (10_000, 1_000_000):
        with Harness(url, jobs) as harness:
            server = harness.server()
            harness.submit("noop")
            supervisor = harness.worker()
            harness.stopwatch()
            until(lambda harness=harness: harness.count("succeeded") == harness.jobs, pause=0.5)
            (worker,) = psutil.Process(supervisor.pid).children()
            peaks = [peak_megabytes(process.pid) for process in (worker, supervisor, server)]
        print(
            f"{jobs:>9,} jobs queued and drained; peak MB: "
            "worker {:.0f}, its supervisor {:.0f}, server {:.0f}".format(*peaks),
            flush=True,
        )
