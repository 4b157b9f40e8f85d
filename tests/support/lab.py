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
from tests.support.forking import fork

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "broker_sched"]
RABBITMQ = os.environ.get("RABBITMQ") or DEFAULT_VERSION
QUEUE_TYPE = os.environ.get("QUEUE_TYPE") or "classic"
QUEUES = ["default", "other", "later", "mail"]


def missing(reason):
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


class Process:
    def __init__(self, command, folder, env, log, *, may_fork=False):
        self._log = log
        if command[: len(COMMAND)] == COMMAND and command[3] in ("server", "worker") and may_fork:
            log.touch()
            self.popen = fork(command[3:], folder, env, log)
            return
        with log.open("wb") as output:
            self.popen = subprocess.Popen(
                command,
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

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
        """Twice, to end the grace period. Not a kill, which would lose the coverage data."""
        for number, seconds in ((signal.SIGTERM, 1), (signal.SIGINT, 20), (signal.SIGKILL, 10)):
            self.popen.send_signal(number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.popen.wait(seconds)
        print(f"--- {self.popen.args[1:]}\n{self.output[-6000:]}")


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
        return self.run(*COMMAND, *args, **settings)

    def start(self, *args, python=None, **settings):
        self._count += 1
        log = self.folder / f"process-{self._count}.log"
        command = [python, "-E", *COMMAND[1:]] if python else COMMAND
        process = Process(
            [*command, *map(str, args)], self.folder, self.env(**settings), log, may_fork=True
        )
        self.callback(process.close)
        return process


class Lab(Workspace):
    """A workspace with a namespace of its own on a real broker."""

    def __init__(self, url, folder, namespace=None):
        super().__init__(folder)
        self.url = url
        self.namespace = namespace or new_namespace("test")
        self.names = Names(self.namespace)
        self.settings |= {"url": url, "namespace": self.namespace}
        self._ledger = folder / "ledger"
        self._ledger.touch()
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
        """Bare pika, which knows nothing of ours."""
        parameters = pika.URLParameters(self.url)
        parameters.heartbeat = 0
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            connection = pika.BlockingConnection(parameters)
        self.callback(lambda: connection.is_open and connection.close())
        channel = connection.channel()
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
