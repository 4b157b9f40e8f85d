"""Our executors pass the suite, and executors with a fault do not."""

import asyncio
import contextlib
import json
import socket

import pytest

from broker_sched import App
from broker_sched.hooks import hookimpl
from broker_sched.testing import ExecutorSuite
from broker_sched.testing.harness import ExecutorHarness, Gate
from tests.support.httpd import Httpd

app = App(http_allow_hosts="127.0.0.1")


def echo(text):
    return text


def fail():
    raise ValueError("as asked")


def wait(port):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.recv(100)


async def echo_async(text):
    return text


async def fail_async():
    fail()


async def wait_async(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        await reader.read(100)


for function in (echo, fail, wait):
    for executor in ("thread", "process"):
        app.task(name=f"{executor}.{function.__name__}", executor=executor)(function)
    app.task(name=f"asyncio.{function.__name__}")(globals()[f"{function.__name__}_async"])


class Functions:
    app = app

    def echoing(self, text):
        return {"task": f"{self.executor}.echo", "args": [text]}

    def failing(self):
        return {"task": f"{self.executor}.fail"}

    def waiting(self, port):
        return {"task": f"{self.executor}.wait", "args": [port]}


class TestAsyncio(Functions, ExecutorSuite):
    executor = "asyncio"


class TestThread(Functions, ExecutorSuite):
    executor = "thread"
    can_stop_work = False


class TestProcess(Functions, ExecutorSuite):
    executor = "process"


class TestHttp(ExecutorSuite):
    app = app

    @pytest.fixture(autouse=True)
    def _site(self):
        with Httpd(lambda request: (200, {}, json.loads(request.body).encode())) as self.site:
            yield

    def echoing(self, text):
        return {"task": "http.request", "args": [self.site.url], "kwargs": {"payload": text}}

    def failing(self):
        return {"task": "http.request", "args": ["ftp://127.0.0.1"]}

    def waiting(self, port):
        return {"task": "http.request", "args": [f"http://127.0.0.1:{port}"]}


class Careless:
    """Swallows errors and cancels, and mangles text."""

    @hookimpl
    def executors(self):
        return {"careless": Careless}

    async def start(self, worker):
        pass

    async def stop(self):
        pass

    async def run(self, execution):
        with contextlib.suppress(BaseException):
            result = await execution.function(*execution.arguments()[0])
            return result.encode("ascii", "ignore").decode()


class CarelessSuite(Functions, ExecutorSuite):
    app = App(plugins=[Careless()])
    executor = "careless"
    for name in ("echo", "fail", "wait"):
        app.task(name=f"careless.{name}", executor=executor)(globals()[f"{name}_async"])


@pytest.mark.parametrize(
    ("test", "complaint"),
    [
        ("test_text_comes_back_unchanged", "is not in the result"),
        ("test_a_failure_fails_only_its_attempt", "run must raise"),
        ("test_a_timeout_stops_its_job", "swallowed the timeout"),
    ],
)
def test_the_suite_can_fail(test, complaint):
    suite = CarelessSuite()
    with contextlib.closing(ExecutorHarness(suite.app, 30)) as bench, Gate(30) as gate:

        def hold():
            gate.await_caller(job := bench.start(suite.waiting(gate.port)))
            return job, gate

        fixtures = [bench, hold] if "timeout" in test else [bench]
        with pytest.raises(AssertionError, match=complaint):
            getattr(suite, test)(*fixtures)
