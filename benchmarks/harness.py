"""A namespace with real processes in it, for one measurement."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import pika
import psutil
import sqlalchemy as sa

from broker_sched import Client
from broker_sched.local.scratch import new_namespace, remove_namespace
from broker_sched.processes import kill_group

ROOT = Path(__file__).parents[1]


def until(condition, seconds=600, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("the benchmark is stuck")
        time.sleep(pause)
    return value


def peak_megabytes(pid):
    """Returns a process's peak memory, or its present size where the kernel keeps no peak."""
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1000
    return psutil.Process(pid).memory_info().rss / 1e6


def open_channel(url):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return pika.BlockingConnection(pika.URLParameters(url)).channel()


class Harness(contextlib.ExitStack):
    def __init__(self, url, jobs, **settings):
        super().__init__()
        self.url = url
        self.jobs = jobs
        self.root = ROOT
        """The folder in which the processes start."""
        self.namespace = name = new_namespace("bench")
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.callback(remove_namespace, url, name, ["default"])
        self.callback(_delete_peer_queues, url, name, [name, f"{name}.DQ", f"{name}.XQ"])
        database = settings.setdefault("database_url", f"sqlite:///{self.folder}/jobs.db")
        self.engine = sa.create_engine(database.replace("postgresql:", "postgresql+psycopg:"))
        self.callback(self.engine.dispose)
        settings = {"url": url, "namespace": name, "http_port": 0} | settings
        self.client = self.enter_context(Client(**settings))
        self.env = os.environ | {f"BROKER_SCHED_{k.upper()}": str(v) for k, v in settings.items()}
        self.env |= {"BENCH_JOBS": str(jobs), "BENCH_FOLDER": str(self.folder)}

    def start(self, module, *args):
        log = self.enter_context((self.folder / "log").open("a"))
        process = subprocess.Popen(
            [sys.executable, "-m", module, *args],
            cwd=self.root,
            env=self.env,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        self.callback(process.wait)
        self.callback(kill_group, process)
        return process

    def run_client(self, contender, action, task):
        """Runs a contender's client in a new process.

        Returns when the action began and ended, or for `call` how long each call took.
        """
        command = [sys.executable, "-m", "benchmarks.contenders", contender, action, task]
        return json.loads(subprocess.check_output(command, cwd=self.root, env=self.env))

    def worker(self, contender="ours", task="noop"):
        return self.start("benchmarks.contenders", contender, "work", task)

    def idle_worker(self, contender="ours", task="noop"):
        """Starts a worker, and returns once it has run a job."""
        self.run_client(contender, "sample", "ready")
        process = self.worker(contender, task)
        until((self.folder / "ready").exists, 60)
        return process

    def server(self):
        process = self.start("broker_sched", "server")
        self.client.request("jobs.list", timeout=60)
        return process

    @property
    def http_url(self):
        return re.findall(r"the API are at (\S+)", (self.folder / "log").read_text())[-1]

    def submit(self, task, state="queued", **fields):
        """Submits the jobs, and returns once the tracker has recorded all of them."""
        for start in range(0, self.jobs, 50_000):
            self.client.submit_many([{"task": task, **fields}] * min(50_000, self.jobs - start))
        until(lambda: self.count(state) == self.jobs, pause=0.2)

    def count(self, state):
        return self.query("SELECT count(*) FROM jobs WHERE state = :state", state=state)

    def query(self, sql, **values):
        with self.engine.connect() as connection:
            return connection.scalar(sa.text(sql), values)

    def until_recorded(self):
        """Waits until every result is stored, and returns the time. Call it after the last job."""
        unfinished = "SELECT EXISTS (SELECT 1 FROM jobs WHERE state IN ('queued', 'running'))"
        until(
            lambda: not self.query(unfinished) and self.count("succeeded") >= self.jobs, pause=0.01
        )
        return time.time()

    def stopwatch(self):
        """Waits for the worker's report: when the first and last job ran, or each latency."""
        until((self.folder / "stopwatch").exists, pause=0.01)
        return json.loads((self.folder / "stopwatch").read_text())


def _delete_peer_queues(url, exchange, queues):
    """Deletes what the other contenders declare."""
    channel = open_channel(url)
    for queue in queues:
        channel.queue_delete(queue)
    channel.exchange_delete(exchange)
    channel.connection.close()
