"""A client in somebody else's process: it works at any time, and leaves nothing to trip over."""

import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from broker_sched import BrokerSchedError

SUBMIT = """
def submit():
    from broker_sched import Client
    global client
    client = globals().get("client") or Client()
    client.submit("noop")
"""

MOMENTS = {
    "from a thread that outlives the main one": """
        import threading
        threading.Thread(target=lambda: (threading.main_thread().join(), submit())).start()
    """,
    "first from an exit handler": """
        import atexit
        atexit.register(submit)
    """,
    "from an exit handler that runs after ours": """
        import atexit
        atexit.register(submit)
        from broker_sched import Client
        client = Client()
        client._run(lambda session: session.reconnector.get())
    """,
    "from a coroutine in an exit handler": """
        import asyncio, atexit
        from broker_sched import App
        atexit.register(lambda: asyncio.run(App().submit_async({"task": "noop"})))
    """,
    "from a signal handler": """
        import signal
        signal.signal(signal.SIGUSR1, lambda *_: submit())
        signal.raise_signal(signal.SIGUSR1)
    """,
    "from the client's own thread, as a __del__ may": """
        from broker_sched import Client
        client = Client()
        async def collect(session):
            submit()
        client._run(collect)
    """,
    "after a daemon has closed all descriptors": """
        import os
        from broker_sched import Client
        client = Client()
        client._run(lambda session: session.reconnector.get())
        if child := os.fork():
            raise SystemExit(os.waitpid(child, 0)[1])
        os.closerange(3, 256)
        submit()
    """,
}


def python(lab, program):
    # A name, since looking one up is what needs a thread.
    url = lab.url.replace("127.0.0.1", "localhost")
    program = SUBMIT + textwrap.dedent(program)
    done = lab.run(sys.executable, "-W", "ignore::DeprecationWarning", "-c", program, url=url)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("program", MOMENTS.values(), ids=MOMENTS)
def test_it_submits(lab, program):
    python(lab, program)
    assert lab.depth(lab.names.queue("default")) == 1


def test_a_submit_while_python_tears_down_its_modules_is_refused_and_does_not_hang(lab):
    program = """
        import os
        from broker_sched import BrokerUnavailable
        submit()
        class Last:
            def __del__(self, submit=client.submit, write=os.write, refused=BrokerUnavailable):
                try:
                    submit("noop")
                except refused as error:
                    write(1, str(error).encode())
        last = Last()
    """
    assert python(lab, program).startswith("Python is shutting down")


def test_it_leaves_the_hosts_signals_loop_logging_and_children_alone(lab):
    program = """
        import asyncio, logging, os, pika, psutil, signal, sys
        logging.basicConfig(level="DEBUG", stream=sys.stdout, format="%(name)s")
        logging.getLogger("asyncio").setLevel("INFO")

        def state():
            handlers = [signal.getsignal(number) for number in range(1, 32)]
            logs = [(each.level, each.handlers[:]) for each in map(logging.getLogger, ("", "pika"))]
            return handlers, signal.set_wakeup_fd(-1), asyncio._get_running_loop(), logs

        before = state()
        submit()
        assert state() == before
        assert len(psutil.Process().net_connections("tcp")) == 1
        if not (child := os.fork()):
            os._exit(len(psutil.Process().net_connections("tcp")))
        assert os.waitpid(child, 0)[1] == 0
        submit()
        logging.getLogger("pika.connection").info("the host's own")
    """
    assert python(lab, program) == "pika.connection\n"


def test_a_done_callback_that_has_begun_is_finished_at_exit(lab):
    lab.fleet()
    program = """
        import atexit, threading
        from broker_sched import Client
        client, begun, exiting = Client(), threading.Event(), threading.Event()
        def callback(job):
            begun.set()
            exiting.wait()
            print(client.submit("add", args=[job.result(), 1]).result(30))
        client.submit("add", args=[1, 1]).add_done_callback(callback)
        begun.wait()
        atexit.register(exiting.set)
    """
    assert python(lab, program) == "3\n"


def test_under_gevent_no_loop_shows_and_other_greenlets_go_on(lab):
    lab.fleet()
    program = """
        from gevent import monkey
        monkey.patch_all()
        import asyncio, gevent, os, pathlib
        from broker_sched import App, Client, ConfigError
        client, called = Client(), []
        job = client.submit("gated", args=["a"])
        job.add_done_callback(lambda _: called.append((job.result(), asyncio._get_running_loop())))
        gevent.spawn(pathlib.Path("gate-open").touch)
        assert job.result(30) == "a"
        assert asyncio.run(asyncio.sleep(0, "own loop")) == "own loop"
        with gevent.Timeout(0.05, False):
            client.submit("gated", args=["b", "never"]).result()
        add = lambda number: client.submit("add", args=[number, 1]).result(30)
        if not (child := os.fork()):
            os._exit(add(1) - 2)
        greenlets = gevent.joinall([gevent.spawn(add, n) for n in range(200)], raise_error=True)
        assert sorted(each.value for each in greenlets) == list(range(1, 201))
        assert os.waitpid(child, 0)[1] == 0
        while not called:
            gevent.sleep(0.01)
        assert called == [("a", None)]
        try:
            App().running().__enter__()
        except ConfigError as error:
            print(error)
    """
    assert python(lab, program).startswith("gevent has patched `threading`")


def test_an_async_client_serves_one_loop_after_another(lab):
    program = """
        import asyncio
        from broker_sched import AsyncClient
        client = AsyncClient()
        for _ in range(3):
            asyncio.run(client.submit("noop"))
        assert not client._sessions
    """
    python(lab, program)
    assert lab.depth(lab.names.queue("default")) == 3


def test_closing_beside_other_threads_calls_leaves_none_waiting(lab):
    client, outcomes = lab.client, set()

    async def nothing(session):
        return "done"

    def call():
        for _ in range(1500):
            try:
                outcomes.add(client._run(nothing))
            except BrokerSchedError as error:
                outcomes.add(str(error))

    with ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(call) for _ in range(4)]
        while not all(each.done() for each in calls):
            client.close()
    assert [each.result() for each in calls] == [None] * 4
    assert outcomes - {"the client was closed during the call"} == {"done"}
