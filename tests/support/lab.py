"""A namespace of its own on a real broker, with real processes in it."""

import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pika
import psutil
import pytest

from broker_sched import App, Client
from broker_sched.amqp.topology import Names
from broker_sched.local.install import DEFAULT_VERSION
from broker_sched.local.scratch import new_namespace, remove_namespace
from broker_sched.model.states import FINAL_STATES
from tests.support.forking import Forked, fork

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "broker_sched"]
RABBITMQ = os.environ.get("RABBITMQ") or DEFAULT_VERSION
QUEUE_TYPE = os.environ.get("QUEUE_TYPE") or "classic"
QUEUES = ["default", "other", "later", "mail"]
MEASURES_COVERAGE = "COVERAGE_PROCESS_CONFIG" in os.environ


def missing(reason):
    """Skips a test that lacks a service or a tool, or fails it in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def until(condition, seconds=30):
    """The first true value that `condition` returns."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(0.02)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def bare_channel(url):
    """A channel of plain pika, which knows nothing of ours."""
    parameters = pika.URLParameters(url)
    parameters.heartbeat = 0
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        connection = pika.BlockingConnection(parameters)
    try:
        yield connection.channel()
    finally:
        if connection.is_open:
            connection.close()


class Process:
    """A running program, and the file that takes its output."""

    def __init__(self, popen, log):
        self.popen = popen
        self._log = log

    @classmethod
    def spawn(cls, command, folder, env, log):
        with log.open("wb") as output:
            popen = subprocess.Popen(
                command,
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        return cls(popen, log)

    @property
    def output(self):
        return self._log.read_text()

    def descendants(self):
        return [child.pid for child in psutil.Process(self.popen.pid).children(recursive=True)]

    def says(self, text, times=1, seconds=60):
        until(lambda: self.output.count(text) >= times or self.popen.poll() is not None, seconds)
        assert self.output.count(text) >= times, self.output
        return self

    @property
    def http_url(self):
        return re.search(r"the API are at (\S+)", self.says("the API are at").output)[1]

    @contextlib.contextmanager
    def frozen(self):
        pids = [self.popen.pid, *self.descendants()]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)

    def stop(self, number=signal.SIGTERM):
        self.popen.send_signal(number)
        return self.popen.wait(60)

    def close(self):
        if isinstance(self.popen, Forked) and not MEASURES_COVERAGE:
            self._kill_with_descendants()
        else:
            self._stop_in_steps()
        print(f"--- {self.popen.args[1:]}\n{self.output[-6000:]}")

    def _kill_with_descendants(self):
        if self.popen.poll() is not None:
            return
        pids = [self.popen.pid]
        with contextlib.suppress(psutil.NoSuchProcess):
            pids += self.descendants()
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.popen.wait(10)

    def _stop_in_steps(self):
        """Lets it save its coverage data and stop its broker. SIGINT ends a grace period."""
        for number, seconds in ((signal.SIGTERM, 1), (signal.SIGINT, 20), (signal.SIGKILL, 10)):
            self.popen.send_signal(number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.popen.wait(seconds)


class Workspace(contextlib.ExitStack):
    """A folder and settings in which a test runs our commands and clients. It has no broker."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.database = folder / "jobs.db"
        self.settings = {
            "database_url": f"sqlite:///{self.database}",
            "http_port": "off",
            "queue_type": QUEUE_TYPE,
        }
        self.variables = {}
        self._count = 0

    def env(self, **settings):
        given = {k: v for k, v in (self.settings | settings).items() if v is not None}
        return {
            **os.environ,
            **self.variables,
            **{f"BROKER_SCHED_{name.upper()}": str(value) for name, value in given.items()},
            "PYTHONPATH": os.pathsep.join([str(ROOT / "tests/apps"), str(ROOT)]),
            "PYTHONDONTWRITEBYTECODE": "1",
            "LAB": str(self.folder),
        }

    def app(self, **settings):
        app = App(**self.settings | settings)
        self.callback(lambda: app._client().close())
        return app

    def new_client(self, **settings):
        return self.enter_context(Client(**self.settings | settings))

    @functools.cached_property
    def client(self):
        return self.new_client()

    def run(self, *command, stdin="", **settings):
        env = self.env(**settings)
        return subprocess.run(
            command,
            cwd=self.folder,
            env=env,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=90,
        )

    def cli(self, *args, **settings):
        """Runs `broker-sched` to its end, in a process of its own."""
        stdout, stderr = self.new_log(), self.new_log()
        popen = fork(args, self.folder, self.env(**settings), stdout=stdout, stderr=stderr)
        self.callback(popen.send_signal, signal.SIGKILL)
        code = popen.wait(90)
        return subprocess.CompletedProcess(args, code, stdout.read_text(), stderr.read_text())

    def start(self, *args, python=None, **settings):
        """Starts `broker-sched`, which runs until the end of the test at most."""
        args, env, log = [str(arg) for arg in args], self.env(**settings), self.new_log()
        if python:
            process = Process.spawn([python, "-E", *COMMAND[1:], *args], self.folder, env, log)
        elif args[0] in ("server", "worker"):
            process = Process(fork(args, self.folder, env, stdout=log, stderr=log), log)
        else:
            process = Process.spawn([*COMMAND, *args], self.folder, env, log)
        self.callback(process.close)
        return process

    def new_log(self):
        self._count += 1
        log = self.folder / f"process-{self._count}.log"
        log.touch()
        return log


class Lab(Workspace):
    """A workspace with a namespace of its own on a real broker."""

    def __init__(self, url, folder, namespace=None, *, removes_namespace=True):
        super().__init__(folder)
        self.url = url
        self.namespace = namespace or new_namespace("test")
        self.names = Names(self.namespace)
        self.settings |= {"url": url, "namespace": self.namespace}
        self._ledger = folder / "ledger"
        self._ledger.touch()
        if removes_namespace:
            self.callback(remove_namespace, url, self.namespace, QUEUES)

    def server(self, **settings):
        return self.start("server", **settings).says("server is ready")

    def worker(self, *args, app="sample:app", **settings):
        return self.start("worker", app, *args, **settings).says("is ready")

    def fleet(self, *args, **settings):
        """A server and a worker. Returns the worker."""
        server = self.start("server")
        worker = self.worker(*args, **settings)
        server.says("server is ready")
        return worker

    def ledger(self, kind="start"):
        """What the sample app's tasks wrote down, outside the scheduler."""
        lines = self._ledger.read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, lines) if entry["kind"] == kind]

    def started(self):
        return [entry["label"] for entry in self.ledger()]

    def open_gate(self, name):
        (self.folder / f"gate-{name}").touch()

    @functools.cached_property
    def channel(self):
        channel = self.enter_context(bare_channel(self.url))
        channel.confirm_delivery()
        return channel

    def publish(self, body, queue="default", exchange=None, **properties):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        properties = pika.BasicProperties(delivery_mode=2, **properties)
        self.channel.basic_publish(exchange or self.names.jobs, queue, body, properties)

    def inbox(self, exchange=None):
        queue = self.channel.queue_declare("", exclusive=True).method.queue
        if exchange:
            self.channel.queue_bind(queue, exchange)
        return queue

    def receive(self, queue):
        def get():
            method, properties, body = self.channel.basic_get(queue, auto_ack=True)
            return method and (properties, body)

        return until(get)

    def depth(self, queue):
        return self.channel.queue_declare(queue, passive=True).method.message_count

    def ended(self, job):
        """The final status of a handle or an id."""
        params = {"id": getattr(job, "id", job), "wait": 2}

        def final():
            status = self.client.request("jobs.get", params)
            return status["state"] in FINAL_STATES and status

        return until(final, 90)
