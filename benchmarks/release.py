"""This checkout against release 0.1, taking turns on one broker.

Each side is a temporary folder with its own `broker_sched` and today's `benchmarks`, so the jobs,
the timing and the installed libraries are the same. `ROUNDS` and `JOBS` change the size of the run.
"""

import compileall
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import races
from benchmarks.harness import ROOT, Harness
from tests.support.postgres import Postgres

COMMIT = "86399bc"
OLD = "release 0.1"
NEW = "this checkout"
# An even number, so that each side goes first equally often.
ROUNDS = int(os.environ.get("ROUNDS", 8))
JOBS = int(os.environ.get("JOBS", 20_000))
RACES = {"drain": races.drain, "publish to finish": races.publish_to_finish}
POSTGRES_RACES = {
    "the tracker's ceiling": races.tracker_ceiling,
    "publish to finish": races.publish_to_finish,
}

_WARM_UP_JOBS = 1000

# Python runs this at the start of every process of a side. The package that it imports is the one
# that the process then uses, because a package is imported only once.
_SITECUSTOMIZE = """
import json, os, sys

import broker_sched

with open(os.path.join(os.environ["BENCH_FOLDER"], "imports"), "a") as imports:
    print(json.dumps({"argv": sys.orig_argv, "file": broker_sched.__file__}), file=imports)
"""


def run(url):
    _compare(url, RACES, settings=dict)


def run_chain(url):
    _compare(url, {"a chain": races.chain}, settings=dict, jobs=500)


def run_on_postgres(url):
    with Postgres() as postgres:
        _compare(url, POSTGRES_RACES, settings=lambda: {"database_url": postgres.new_database()})


def _compare(url, chosen, settings, jobs=JOBS):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        sides = {OLD: _extract_release(folder / "old"), NEW: _copy_checkout(folder / "new")}
        for name, root in sides.items():
            _add_benchmarks(root)
            _measure(races.publish_to_finish, url, root, _WARM_UP_JOBS, settings())
            print(f"{name}: the client, server and worker import {root / 'broker_sched'}")
        for title, race in chosen.items():
            rates = {OLD: [], NEW: []}
            for index in range(ROUNDS):
                for name in (OLD, NEW) if index % 2 == 0 else (NEW, OLD):
                    rates[name].append(_measure(race, url, sides[name], jobs, settings()))
            _report(f"{title}, {jobs:,} jobs", rates)


def _extract_release(root):
    command = ["git", "archive", COMMIT, "broker_sched"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        sys.exit(f"{OLD} (commit {COMMIT}) must be in git's history: {archive.stderr.decode()}")
    root.mkdir()
    subprocess.run(["tar", "-x"], cwd=root, input=archive.stdout, check=True)
    return root


def _copy_checkout(root):
    """Copies the working tree's package, so that both sides run from the same kind of folder."""
    _copy_package("broker_sched", root)
    return root


def _add_benchmarks(root):
    _copy_package("benchmarks", root)
    (root / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    compileall.compile_dir(root, quiet=1)


def _copy_package(name, root):
    shutil.copytree(ROOT / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))


def _measure(race, url, root, jobs, settings):
    """Runs a race once with the code in `root`, and returns its jobs a second."""
    with Harness(url, jobs, **settings) as harness:
        harness.root = root
        # The working directory is not enough: a supervisor starts its worker with `python -P`.
        harness.env["PYTHONPATH"] = str(root)
        rate = race(harness, races.OURS)["jobs/s"]
        _check_imports(harness.folder / "imports", root)
    return rate


def _check_imports(record, root):
    """Exits unless a client, a server and a worker ran, and every process used `root`."""
    lines = record.read_text().splitlines() if record.exists() else []
    missing = {"client", "server", "worker"}
    for process in map(json.loads, lines):
        if not Path(process["file"]).is_relative_to(root):
            sys.exit(f"{' '.join(process['argv'])} imported {process['file']}, not from {root}")
        missing.discard(_role(process["argv"]))
    if missing:
        sys.exit(f"cannot tell which code these imported: {', '.join(sorted(missing))}")


def _role(argv):
    if "bulk" in argv or "chain" in argv:
        return "client"
    if "server" in argv:
        return "server"
    # The process that runs the jobs, not its supervisor.
    if any(word.startswith("broker_sched.worker") for word in argv):
        return "worker"
    return None


def _report(title, rates):
    print(f"{title}, in jobs/s; median and range of {ROUNDS}")
    medians = {name: statistics.median(values) for name, values in rates.items()}
    for name, values in rates.items():
        print(f"  {name:<15}{medians[name]:>8,.0f}  ({min(values):,.0f} to {max(values):,.0f})")
    print(f"  {NEW} / {OLD}: {medians[NEW] / medians[OLD]:.3f}x by the medians", flush=True)
    if ROUNDS > 1:
        # The two measurements of a round are neighbours in time, so their ratio cancels drift.
        logs = [math.log(new / old) for new, old in zip(rates[NEW], rates[OLD], strict=True)]
        mean = statistics.fmean(logs)
        margin = 2 * statistics.stdev(logs) / math.sqrt(ROUNDS)
        print(
            f"  round by round: {math.exp(mean):.3f}x; two standard errors span "
            f"{math.exp(mean - margin):.3f}x to {math.exp(mean + margin):.3f}x",
            flush=True,
        )
