"""Lost connections. The tests that kill or reconfigure a broker have one of their own."""

import asyncio
import fcntl
import select
import signal
import socket
import termios

import pika.exceptions
import pytest
import uvloop

from broker_sched import BrokerBlocked, ConfigError
from broker_sched.amqp.connection import Connection
from broker_sched.amqp.errors import ConnectionLost
from tests.support.clients import either_client
from tests.support.lab import Lab, until
from tests.support.proxy import Proxy


@pytest.fixture(scope="module")
def broker(private_broker):
    with private_broker(config="consumer_timeout = 1000") as broker:
        yield broker


@pytest.fixture
def own_lab(broker, tmp_path):
    with Lab(broker.url, tmp_path) as lab:
        yield lab


def with_heartbeat(url, seconds):
    return f"{url}{'&' if '?' in url else '?'}heartbeat={seconds}"


def test_jobs_that_block_do_not_stop_the_heartbeat(lab):
    proxy = lab.enter_context(Proxy(lab.url))
    lab.fleet(url=with_heartbeat(proxy.url, 2))
    tasks = ["sleep", "busy", "blocking.async", "holds.gil"]
    for job in [lab.client.submit(task, args=[task, 10]) for task in tasks]:
        job.result(60)
    assert (sorted(lab.started()), proxy.connections) == (sorted(tasks), 2)


def test_everything_recovers_from_a_frozen_connection(lab):
    proxy = lab.enter_context(Proxy(lab.url))
    url = with_heartbeat(proxy.url, 1)
    lab.server(url=url)
    lab.worker(url=url)
    proxy.freeze()
    assert lab.client.submit("add", args=[1, 2]).result(60) == 3


def test_a_job_that_runs_through_a_lost_connection_runs_once(lab):
    proxy = lab.enter_context(Proxy(lab.url))
    worker = lab.fleet(url=proxy.url)
    job = lab.client.submit("gated", args=["a"])
    lab.publish({"task": "gated", "args": ["no id"]})
    until(lambda: len(lab.started()) == 2)
    proxy.cut()
    worker.says("connected again")
    assert lab.client.submit("add", args=[1, 2]).result(30) == 3
    lab.open_gate("open")
    assert job.result(30) == "a"
    assert worker.stop() == 0
    assert (len(lab.started()), lab.depth(lab.names.queue("default"))) == (2, 0)


def test_nothing_is_lost_while_connections_are_cut_under_load(lab):
    proxy = lab.enter_context(Proxy(lab.url))
    jobs = lab.client.submit_many({"task": "sleep", "args": [n, 0.005]} for n in range(3000))
    server = lab.server(url=proxy.url)
    lab.worker(url=proxy.url)
    for count in range(400, 2400, 400):
        until(lambda count=count: len(lab.started()) > count)
        proxy.cut()
    server.stop(signal.SIGKILL)
    lab.server()
    assert [job.result(60) for job in jobs] == list(range(3000))


def test_a_reset_behind_much_unread_data_is_a_lost_connection(lab):
    proxy, queue = lab.enter_context(Proxy(lab.url)), lab.names.queue("default")
    proxy.resets = True
    lab.client.submit_many([{"task": "echo", "args": ["x" * 1000]}] * 1000)

    async def wake_up_to_it():
        connection = await Connection.open(proxy.url, "test")
        channel, stream = await connection.channel(), connection.pika._transport._sock
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        connection.pika._transport._MAX_CONSUME_BYTES = 10_000  # Less than any socket holds.
        await channel.consume(queue, lambda *_: None, 0)
        until(
            lambda: int.from_bytes(fcntl.ioctl(stream, termios.FIONREAD, bytes(4)), "little") > 3e4
        )
        proxy.cut()
        (errors := select.poll()).register(stream, select.POLLERR)
        assert errors.poll(30_000)
        with pytest.raises(ConnectionLost):  # noqa: PT012
            while True:
                await asyncio.sleep(0.01)
                await channel.ready_count(queue)
        await connection.close()

    uvloop.run(wake_up_to_it())


def test_a_worker_declares_its_deleted_queue_again(lab):
    worker = lab.fleet()
    lab.channel.queue_delete(lab.names.queue("default"))
    worker.says("connected again")
    assert lab.client.submit("add", args=[1, 2]).result(30) == 3


def test_a_job_outlasts_the_consumer_timeout(broker, own_lab):
    lab = own_lab
    broker.rabbitmqctl("eval", "application:set_env(rabbit, channel_tick_interval, 200).")
    worker = lab.fleet()
    job = lab.client.submit("gated", args=["a"])
    until(lab.started)
    # An ordinary queue shows when the broker's timeout has passed.
    control = lab.inbox()
    lab.channel.basic_publish("", control, b"held")
    lab.channel.basic_consume(control, lambda *_: None)
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="timed out"):
        lab.channel.start_consuming()
    lab.open_gate("open")
    assert (job.result(30), lab.started()) == ("a", ["a"])
    assert "lost the broker" not in worker.output


@either_client
def test_a_memory_alarm_gives_a_specific_error(broker, own_lab, make):
    lab = own_lab
    lab.fleet()
    client = make(lab, submit_timeout=2)
    client.submit("noop").result(30)
    broker.rabbitmqctl("set_vm_memory_high_watermark", "0.00001")
    try:
        until(lambda: "memory" in broker.rabbitmqctl("eval", "rabbit_alarm:get_alarms()."))
        for _ in range(2):
            with pytest.raises(BrokerBlocked, match=r"outcome is unknown.*low on memory"):
                client.submit("noop")
    finally:
        broker.rabbitmqctl("set_vm_memory_high_watermark", "0.6")
    until(lambda: "memory" not in broker.rabbitmqctl("eval", "rabbit_alarm:get_alarms()."))
    assert client.submit("add", args=[1, 2]).result(30) == 3


def test_a_user_who_may_only_publish(broker, own_lab):
    lab = own_lab
    lab.fleet()
    broker.rabbitmqctl("add_user", "shop", "p@ss/word")
    broker.rabbitmqctl("set_permissions", "shop", "^$", rf"^{lab.namespace}\.jobs$", "^$")
    url = f"amqp://shop:p%40ss%2Fword@{lab.url.rpartition('@')[2]}"
    job = lab.new_client(url=url).submit("add", args=[1, 2])
    assert lab.ended(job)["result"] == 3
    with pytest.raises(ConfigError, match="lacks a permission"):
        job.status()
    assert "lacks a permission" in lab.cli("worker", "sample:app", url=url).stderr


@pytest.mark.timeout(400)
def test_the_broker_is_killed_five_times(broker, own_lab):
    lab = own_lab
    worker = lab.fleet()
    # Long enough for the broker to have written down its new queues and this job.
    held = lab.client.submit("gated", args=["held"])
    lab.client.submit("sleep", args=["settle", 2]).result(30)
    for n in range(5):
        broker.kill()
        broker.start()
        assert lab.client.submit("fail", args=[n, 1]).result(60) == 2
    lab.open_gate("open")
    assert held.result(30) == "held"
    assert "Traceback" not in worker.output
