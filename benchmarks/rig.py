"""A namespace with real processes in it, for one measurement."""

import contextlib
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import pika
import psutil

from broker_sched import Client
from broker_sched.local.scratch import new_namespace, remove_namespace

ROOT = Path(__file__).parents[1]


def until(condition, seconds=600, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("the benchmark is stuck")
        time.sleep(pause)
    return value


def peak_megabytes(pid):
    """The kernel's high-water mark where there is one, else the size now."""
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1000
    return psutil.Process(pid).memory_info().rss / 1e6


def open_channel(url):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return pika.BlockingConnection(pika.URLParameters(url)).channel()


class Rig(contextlib.ExitStack):
    def __init__(self, url, jobs):
        super().__init__()
        self.url = url
        self.jobs = jobs
        self.namespace = new_namespace("bench")
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.callback(remove_namespace, url, self.namespace, ["default"])
        self.client = self.enter_context(Client(url, namespace=self.namespace))
        self._env = os.environ | {
            "BROKER_SCHED_URL": url,
            "BROKER_SCHED_NAMESPACE": self.namespace,
            "BROKER_SCHED_DATABASE_URL": f"sqlite:///{self.folder}/jobs.db",
            "dramatiq_queue_prefetch": "256",
            "BENCH_JOBS": str(jobs),
            "BENCH_FOLDER": str(self.folder),
        }

    def start(self, module, *args):
        log = self.enter_context((self.folder / "log").open("a"))
        process = subprocess.Popen(
            [sys.executable, "-m", module, *args], cwd=ROOT, env=self._env, stdout=log, stderr=log
        )
        self.callback(process.wait)
        self.callback(process.terminate)
        return process

    def server(self):
        process = self.start("broker_sched", "server")
        self.client.request("jobs.list", timeout=60)
        return process

    def submit(self, task, state="queued", **fields):
        """Returns once the tracker has recorded all of them."""
        for start in range(0, self.jobs, 50_000):
            self.client.submit_many([{"task": task, **fields}] * min(50_000, self.jobs - start))
        until(lambda: self.count(state) == self.jobs, pause=0.2)

    def count(self, state):
        return self.query("SELECT count(*) FROM jobs WHERE state = ?", state)

    def query(self, sql, *values):
        with contextlib.closing(sqlite3.connect(self.folder / "jobs.db")) as database:
            return database.execute(sql, values).fetchone()[0]

    def stopwatch(self):
        """When the first and the last job ran."""
        until((self.folder / "stopwatch").exists, pause=0.01)
        return tuple(map(float, (self.folder / "stopwatch").read_text().split()))
