"""A single job leaves from its caller's thread, and must still arrive exactly once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from broker_sched import SubmitUnconfirmed
from broker_sched.amqp import framing
from broker_sched.client import lending
from broker_sched.testing import Capture
from tests.support.lab import until
from tests.support.proxy import Proxy


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    """Neither a slow confirm nor the loop's own reading decides which way a job takes."""
    monkeypatch.setattr(lending, "_CONFIRM_SECONDS", 30)
    monkeypatch.setattr(lending, "_READ_EVERY", 600)


@pytest.fixture
def connect(lab):
    def connect(url=lab.url):
        client = lab.new_client(url=f"{url}?heartbeat=0")
        client.submit("noop")
        until(lambda: client.submit("noop") and client._runtime().session._loan)
        lab.channel.queue_purge(lab.names.queue("default"))
        return client

    return connect


def depth(lab):
    return lab.depth(lab.names.queue("default"))


def while_waiting_for_the_ack(monkeypatch, action):
    is_readable = framing._is_readable

    def interrupted(sock, seconds):
        if seconds:
            monkeypatch.setattr(framing, "_is_readable", is_readable)
            if action() is False:
                return False
        return is_readable(sock, seconds)

    monkeypatch.setattr(framing, "_is_readable", interrupted)


def test_it_needs_no_other_thread(lab, connect):
    client, release = connect(), threading.Event()
    client._runtime()._loop.call_soon_threadsafe(release.wait)
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(client.submit, "noop").result(30)
        finally:
            release.set()
    assert depth(lab) == 1


@pytest.mark.parametrize("seconds", [0, 0.001, 30])
def test_threads_take_turns_with_the_loop(lab, connect, monkeypatch, seconds):
    client = connect()
    monkeypatch.setattr(lending, "_CONFIRM_SECONDS", seconds)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: client.submit_many([{"task": "noop"}] * n), [1, 1, 1, 2] * 25))
    assert depth(lab) == 125


def test_a_signal_handler_may_submit_in_the_middle_of_a_submit(lab, connect, monkeypatch):
    client = connect()
    monkeypatch.setattr(lending, "_LONGEST_LOAN", 600)
    while_waiting_for_the_ack(monkeypatch, lambda: client.submit("noop"))
    client.submit("noop")
    assert depth(lab) == 2


@pytest.mark.parametrize("takes_its_ack", [True, False])
def test_a_caller_that_is_held_up_keeps_its_connection(lab, connect, monkeypatch, takes_its_ack):
    def wait_for_another_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(client.submit, "noop").result(30)
        return None if takes_its_ack else False

    client = connect()
    first = client._runtime().session._loan.transport
    monkeypatch.setattr(lending, "_LONGEST_LOAN", 0.01)
    while_waiting_for_the_ack(monkeypatch, wait_for_another_thread)
    client.submit("noop")
    assert depth(lab) == 2
    until(lambda: not first.is_open)


def test_a_capture_also_stops_a_client_that_is_connected(lab, connect):
    client = connect()
    with Capture() as captured:
        client.submit("noop")
    assert (len(captured.jobs), depth(lab)) == (1, 0)


def test_the_client_works_on_after_ctrl_c(lab, connect, monkeypatch):
    def ctrl_c():
        raise KeyboardInterrupt

    client = connect()
    while_waiting_for_the_ack(monkeypatch, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        client.submit("noop")
    until(lambda: depth(lab) == 1)
    client.submit("noop")
    assert depth(lab) == 2


def test_a_connection_that_was_lost_on_the_shelf_fails_no_request(lab, connect):
    def cut(proxy, client):
        transport = client._runtime().session._loan.transport
        proxy.cut()
        until(lambda: framing._is_readable(transport.connection.pika.socket, 0))

    lab.server()
    with Proxy(lab.url) as proxy:
        client = connect(proxy.url)
        cut(proxy, client)
        assert client.request("queues.pause", {"name": "default"})  # Never sent twice.
        client.submit("noop")
        cut(proxy, client)
        client.submit("noop")
    assert depth(lab) == 2


def test_a_missing_confirm_is_reported(lab, connect, monkeypatch):
    lab.settings["submit_timeout"] = 2
    with Proxy(lab.url) as proxy:
        client = connect(proxy.url)
        monkeypatch.setattr(lending, "_CONFIRM_SECONDS", 0.001)
        proxy.freeze()
        with pytest.raises(SubmitUnconfirmed, match="job mine within 2 s"):
            client.submit("noop", id="mine")
