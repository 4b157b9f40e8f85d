"""What a worker keeps after failures and reconnects, and how fast it answers a probe."""

import re

import httpx
import psutil

from benchmarks.harness import Harness, until
from tests.support.proxy import Proxy


def leak(url):
    with Harness(url, 0) as harness:
        server = psutil.Process(harness.server().pid)
        proxy = harness.enter_context(Proxy(url))
        harness.env["BROKER_SCHED_URL"] = proxy.url
        (worker,) = psutil.Process(harness.idle_worker().pid).children()
        for title, rounds in (("after a warm-up", 10), ("20,000 failures, 50 reconnects on", 50)):
            for _ in range(rounds):
                goal = harness.count("failed") + 400
                harness.client.submit_many({"task": "fail", "args": [n]} for n in range(400))
                until(lambda goal=goal: harness.count("failed") == goal)
                proxy.cut()
            harness.client.submit("nothing").result(60)
            for name, process in (("worker", worker), ("server", server)):
                size = f"{process.memory_info().rss / 1e6:.1f} MB"
                print(
                    f"{title}: {name} {size}, {process.num_fds()} files, "
                    f"{process.num_threads()} threads"
                )


def probe(url):
    with Harness(url, 0) as harness:
        harness.server()
        harness.start("broker_sched", "worker", "benchmarks.contenders.ours:app", "--probes", "0")
        harness.client.submit_many([{"task": "spin", "args": [60]}] * 8)
        until(lambda: harness.count("running") == 8)
        root = re.search(r"the probes are at (\S+)", (harness.folder / "log").read_text())[1]
        with httpx.Client() as http:
            answers = [http.get(f"{root}/readyz").raise_for_status() for _ in range(200)]
        slowest = max(answer.elapsed.total_seconds() for answer in answers)
        print(f"with every slot in a busy loop, the slowest of 200 probes: {slowest * 1000:.1f} ms")
