"""A light mix of every kind of work for half an hour, to show what grows. SOAK_MINUTES overrides.

Jobs and runs are kept for 30 s, so their tables should soon be level. No setting shortens the
retention of the tables in `_FIXED_RETENTION`, so those may grow throughout, and the store too.
"""

import os
import statistics
import sys
import time

import httpx
import psutil

from benchmarks.harness import Harness, until
from broker_sched.store import schema

MINUTES = float(os.environ.get("SOAK_MINUTES", 30))

_APP = "benchmarks.contenders.soaked"
_RETENTION = 30
_SAMPLE_SECONDS = 5
_STUCK_SECONDS = 60
_POINTS = 6
_ENDS = {
    "failing": "failed",
    **dict.fromkeys(("plain", "retried", "timed", "keyed", "limited", "fair"), "succeeded"),
    **dict.fromkeys(("labelled", "logging", "step", "durable", "tick"), "succeeded"),
}
_FIXED_RETENTION = {
    "tallies": "1 day",
    "task_tallies": "8 days",
    "audit_log": "90 days",
    "spent_tickets": "1 day",
    "notices": "1 hour",
    "workers": "1 hour",
    "fair_queues": "1 hour",
}
_LISTS = ("jobs", "dead", "runs", "schedules", "workers", "queues", "tasks", "limits")
_PATHS = [
    *(f"{root}/{name}" for name in _LISTS for root in ("", "/api/v1")),
    *("/", "/tenants", "/api/v1/stats", "/metrics"),
]


def run(url):
    with Harness(url, 0, retention=_RETENTION, dead_retention=_RETENTION) as harness:
        processes = _start(harness)
        http = harness.enter_context(httpx.Client(base_url=harness.http_url, timeout=30))
        samples = []
        began = time.time()
        last_ends = dict.fromkeys([*_ENDS, "a run"], began)
        for n in range(max(round(MINUTES * 60 / _SAMPLE_SECONDS), _POINTS)):
            time.sleep(max(began + (n + 1) * _SAMPLE_SECONDS - time.time(), 0))
            samples.append(_sample(harness, processes, began))
            if problem := _stoppage(harness, processes, last_ends):
                _report(samples)
                log = (harness.folder / "log").read_text()[-3000:]
                sys.exit(f"work stopped flowing: {problem}. The log ends:\n{log}")
            for path in _PATHS[n % 4 :: 4]:
                http.get(path).raise_for_status()
        _report(samples)
        if idle := [kind for kind, moment in last_ends.items() if moment == began]:
            sys.exit(f"these never ended: {', '.join(idle)}")
        rate = harness.query("SELECT max(seq) FROM jobs") / (time.time() - began)
        print(f"{rate:.0f} jobs a second were recorded, and every kind kept flowing")


def _start(harness):
    server = harness.start("broker_sched", "server", f"{_APP}:app")
    harness.client.request("jobs.list", timeout=60)
    supervisor = psutil.Process(harness.start("broker_sched", "worker", f"{_APP}:app").pid)
    harness.client.submit("plain", args=[0]).result(60)
    (worker,) = supervisor.children()
    submitter = harness.start(_APP)
    until(lambda: harness.query("SELECT count(*) FROM runs"), 60)
    return {
        "server": psutil.Process(server.pid),
        "worker": worker,
        "supervisor": supervisor,
        "submitter": psutil.Process(submitter.pid),
    }


def _is_alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def _sample(harness, processes, began):
    sample = {"minutes": (time.time() - began) / 60}
    for name, process in processes.items():
        if _is_alive(process):
            sample[f"{name}, MB"] = process.memory_info().rss / 1e6
            sample[f"{name}, threads"] = process.num_threads()
            sample[f"{name}, descriptors"] = process.num_fds()
    # Most tables follow the rate, so a change in it explains a change in them.
    since = time.time() - _SAMPLE_SECONDS
    recent = "SELECT count(*) FROM jobs WHERE finished_at > :moment"
    sample["jobs ended a second"] = harness.query(recent, moment=since) / _SAMPLE_SECONDS
    sizes = {path.name: path.stat().st_size / 1e6 for path in harness.folder.glob("jobs.db*")}
    sample["store with its WAL, MB"] = sum(sizes.values())
    sample["the WAL alone, MB"] = sizes.get("jobs.db-wal", 0.0)
    for table in sorted(schema.metadata.tables):
        kept = f" (kept {_FIXED_RETENTION[table]})" if table in _FIXED_RETENTION else ""
        sample[f"rows in {table}{kept}"] = harness.query(f"SELECT count(*) FROM {table}")
    return sample


def _stoppage(harness, processes, last_ends):
    """Says what has stopped, if anything. `last_ends` remembers what the store soon forgets."""
    for name, process in processes.items():
        if not _is_alive(process):
            return f"the {name} has exited"
    latest = "SELECT max(finished_at) FROM jobs WHERE task = :task AND state = :state"
    ends = {task: harness.query(latest, task=task, state=state) for task, state in _ENDS.items()}
    ends["a run"] = harness.query("SELECT max(finished_at) FROM runs WHERE state = 'succeeded'")
    last_ends.update({kind: moment for kind, moment in ends.items() if moment})
    too_old = time.time() - _STUCK_SECONDS
    if stopped := [kind for kind, moment in last_ends.items() if moment < too_old]:
        return f"no end in {_STUCK_SECONDS} s for {', '.join(stopped)}"
    stuck = "SELECT task FROM jobs WHERE finished_at IS NULL AND submitted_at < :moment"
    if task := harness.query(stuck, moment=too_old):
        return f"a job of {task} is unfinished after {_STUCK_SECONDS} s"
    return None


def _report(samples):
    """Growth compares means, since rows come steadily and go in sweeps."""
    count = len(samples)
    points = sorted({(count * n - 1) // _POINTS for n in range(1, _POINTS + 1)})
    print("growth is the mean of the last third less that of the middle third")
    for name in samples[0]:
        values = [sample.get(name, 0) for sample in samples]
        if not any(values):
            continue
        digits = 1 if isinstance(values[0], float) else 0
        line = f"  {name:<38}" + "".join(f"{values[n]:>9,.{digits}f}" for n in points)
        if name == "minutes":
            line += f"{'growth':>10}"
        elif count >= 3:
            middle = statistics.mean(values[count // 3 : count * 2 // 3])
            growth = statistics.mean(values[count * 2 // 3 :]) - middle
            line += f"{growth:>+10,.1f}" + (f"{growth / middle:>+8.1%}" if middle else "")
        print(line)
    empty = [name for name in samples[0] if not any(sample.get(name) for sample in samples)]
    print("  always empty:", ", ".join(name.removeprefix("rows in ") for name in empty))
