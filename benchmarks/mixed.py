"""How long jobs wait under a load like production's, for this project and its peers.

Each contender gets the same 30 s of Poisson arrivals, which fill 80% of 32 slots. Jobs sleep from
5 ms to 2 s, and have three priorities. 10% are delayed by 1 to 5 s, and another 2% fail once and
are retried after 1 s. A job's wait runs from when it was due until its first start, so it includes
the submit. Delayed jobs are left out of the figures by priority.

All use one durable classic queue with ten priorities, persistent messages and confirms, and
acknowledge a job after running it. The peers record nothing, and their prefetch equals their slots,
so that waiting jobs stay where the broker sorts them by priority.

- broker-sched has its default settings, threads, and a server that records every job.
- Celery has its prefork pool. Delays and retries use `countdown`: the worker holds such a job and
  raises its prefetch meanwhile. That needs a prefetch by channel, which RabbitMQ has deprecated, so
  one line overrides Celery in its favour. With settings alone it needs twice the prefetch, and
  then high priorities wait about as long as low ones.
- Dramatiq has one process with a thread for each slot. Delays and retries wait in a worker, which
  by default looks for due ones once a second when idle. Here it looks every 50 ms: the same
  setting wakes every idle thread, so less would cost the other jobs.
- Taskiq has `async def` tasks on uvloop, and `SmartRetryMiddleware`. Delays and retries use its
  delay queue, where RabbitMQ expires only the first message, so a short delay waits behind a longer
  one. Its alternatives need a broker plugin that RabbitMQ does not ship, or a scheduler process.
"""

import collections
import json
import statistics
import sys
from importlib.metadata import version

from benchmarks.contenders.mixed_plan import LOAD, PRIORITIES, SLOTS, plan
from benchmarks.harness import Harness, until
from benchmarks.peers import ROUNDS

MODULES = {
    "broker-sched": "mixed_ours",
    "Celery": "mixed_celery",
    "Dramatiq": "mixed_dramatiq",
    "Taskiq": "mixed_taskiq",
}
_GROUPS = [*PRIORITIES, "delayed"]


def run(url):
    jobs = plan()
    waits = {name: collections.defaultdict(list) for name in MODULES}
    for _ in range(ROUNDS):
        for name in MODULES:
            with Harness(url, len(jobs)) as harness:
                for job, wait in zip(jobs, _replay(harness, name, jobs), strict=True):
                    waits[name]["delayed" if job.delay else job.priority].append(wait * 1000)
    print(f"{len(jobs):,} jobs at {LOAD:.0%} of {SLOTS} slots; rounds pooled: {ROUNDS}")
    print(f"  {'wait in ms, p50 and p99':<24}" + "".join(f"{group:>20}" for group in _GROUPS))
    for name, by_group in waits.items():
        cuts = [statistics.quantiles(by_group[g], n=100, method="inclusive") for g in _GROUPS]
        label = f"{name} {version(name)}"
        print(f"  {label:<24}" + "".join(f"{c[49]:>11,.1f}{c[98]:>9,.1f}" for c in cuts))


def _replay(harness, name, jobs):
    """Returns each job's wait in seconds."""
    is_ours = name == "broker-sched"
    if is_ours:
        harness.server()
    harness.worker(MODULES[name])
    if harness.start("benchmarks.contenders.mixed_replay", MODULES[name]).wait():
        _fail(harness, f"{name} could not be given its jobs")
    numbers = set(range(len(jobs)))
    try:
        until(lambda: numbers <= _marks(harness, "ended").keys(), 60, pause=0.5)
    except TimeoutError:
        missing = numbers - _marks(harness, "ended").keys()
        _fail(harness, f"{name} did not finish {len(missing):,} of {len(jobs):,} jobs")
    if is_ours:
        harness.until_recorded()
    began = float((harness.folder / "began").read_text())
    starts = _marks(harness, "started")
    return [starts[n] - (began + job.arrival + job.delay) for n, job in enumerate(jobs)]


def _marks(harness, kind):
    """When each job first started or ended, by its number."""
    *lines, _unfinished = (harness.folder / kind).read_text().split("\n")
    return dict(sorted(map(json.loads, lines), reverse=True))


def _fail(harness, problem):
    sys.exit(f"{problem}. The log ends:\n{(harness.folder / 'log').read_text()[-3000:]}")
