import asyncio
import collections
import gc
import sys
import textwrap
import threading
from urllib.parse import urlsplit

import aio_pika
import pytest

from broker_sched import (
    AsyncClient,
    Client,
    ConfigError,
    JobFailed,
    JobNotFound,
    RequestFailed,
    SubmitUnconfirmed,
)
from tests.support.clients import either_client
from tests.support.lab import until
from tests.support.proxy import Proxy


def test_sharing_between_threads_and_forks(lab):
    script = """
        import os, threading
        from broker_sched import Client

        client = Client()

        def submit(name):
            for n in range(25):
                client.submit("sleep", args=[f"{name}-{n}"])

        client.submit("sleep", args=["first"]).result()
        threads = [threading.Thread(target=submit, args=[f"thread{t}"]) for t in range(16)]
        for thread in threads:
            thread.start()
        children = []
        for f in range(4):
            if pid := os.fork():
                children.append(pid)
            else:
                submit(f"fork{f}")
                client.submit("noop").result()
                raise SystemExit
        for thread in threads:
            thread.join()
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 4
        client.submit("sleep", args=["last"]).result()
    """
    worker = lab.fleet()
    done = lab.run(sys.executable, "-W", "ignore", "-c", textwrap.dedent(script))
    assert (done.returncode, done.stderr) == (0, "")
    until(lambda: len(set(lab.started())) == 502)
    worker.stop()
    assert set(collections.Counter(lab.started()).values()) == {1}
    assert lab.depth(lab.names.queue("default")) == 0


@either_client
def test_everything_by_name(lab, make):
    lab.fleet()
    client = make(lab)
    assert client.submit("add", args=[1, 2], priority=" High ").result(30) == 3
    jobs = client.submit_many({"task": "add", "args": [n, 1]} for n in range(600))
    assert client.job(jobs[-1].id).result(30) == 600
    assert jobs[-1].status().task == "add"
    with pytest.raises(JobFailed) as failed:
        client.submit("add", args=["one", 2]).result(30)
    assert failed.value.status.reason == "invalid_arguments"
    assert len(client.request("dead.list")["jobs"]) == 1
    with pytest.raises(JobNotFound):
        client.job("nobody").result(30)
    with pytest.raises(RequestFailed, match=r"did you mean 'jobs\.list'") as refused:
        client.request("job.list")
    assert refused.value.code == "unknown_op"


@either_client
def test_a_wrong_password_or_vhost(lab, make):
    parts = urlsplit(lab.url)
    wrong = parts._replace(netloc=f"{parts.username}:hunter2@{parts.netloc.rpartition('@')[2]}")
    with pytest.raises(ConfigError, match="refused the login") as error:
        make(lab, url=wrong.geturl()).submit("noop")
    assert "hunter2" not in str(error.value)
    with pytest.raises(ConfigError, match="virtual host 'nowhere'"):
        make(lab, url=parts._replace(path="/nowhere").geturl()).submit("noop")


@either_client
def test_a_frozen_connection_gives_an_unknown_outcome_and_is_replaced(lab, make):
    proxy = lab.enter_context(Proxy(lab.url))
    client = make(lab, url=proxy.url, submit_timeout=4)
    client.submit("noop")
    proxy.freeze()
    with pytest.raises(SubmitUnconfirmed, match="outcome is unknown") as error:
        client.submit("noop", id="lost")
    assert error.value.ids == ["lost"]
    client.submit("noop")
    proxy.cut()
    client.submit("noop")
    assert lab.depth(lab.names.queue("default")) == 3


@either_client
def test_a_wait_outlives_its_connection_and_its_server(lab, make):
    proxy = lab.enter_context(Proxy(lab.url))
    server = lab.server()
    lab.worker()
    job = make(lab, url=proxy.url).submit("gated", args=["a"])
    results = []
    waiter = threading.Thread(target=lambda: results.append(job.result(60)))
    waiter.start()
    until(lambda: job.status().state == "running")
    proxy.cut()
    server.stop(9)
    lab.server()
    lab.open_gate("open")
    waiter.join()
    assert results == ["a"]


@either_client
def test_a_deleted_exchange_is_declared_again(lab, make):
    client = make(lab)
    client.submit("noop")
    lab.channel.exchange_delete(lab.names.jobs)
    client.submit("noop")
    lab.channel.exchange_unbind(lab.names.route, lab.names.jobs)
    lab.channel.queue_unbind(lab.names.tracker, lab.names.jobs, "")
    client.submit("noop")
    assert lab.depth(lab.names.queue("default")) == 3


@either_client
def test_a_queue_with_other_arguments(lab, make):
    lab.channel.queue_declare(lab.names.queue("default"), durable=True)
    with pytest.raises(ConfigError, match=r"other arguments.*queue\.default"):
        make(lab).submit("noop")


@pytest.mark.parametrize("connect", [aio_pika.connect, aio_pika.connect_robust])
def test_the_async_client_shares_a_connection(lab, connect):
    lab.fleet()
    settings = {name: lab.settings[name] for name in ("namespace", "queue_type")}

    async def main():
        async with await connect(lab.url) as connection:
            async with AsyncClient(connection=connection, **settings) as client:
                jobs = await asyncio.gather(*(client.submit("add", args=[n, n]) for n in range(50)))
                results = await asyncio.gather(*(job.result(30) for job in jobs))
            await connection.channel()
        return results

    assert asyncio.run(main()) == list(range(0, 100, 2))


def test_a_dropped_client_leaves_no_thread(lab):
    before = set(threading.enumerate())
    Client(**lab.settings).submit("noop")
    gc.collect()
    until(lambda: set(threading.enumerate()) <= before)


def test_closing_ends_a_wait(lab):
    lab.server()
    client, errors = lab.new_client(), []
    job = client.submit("noop")

    def wait():
        try:
            job.result()
        except Exception as error:
            errors.append(str(error))

    waiter = threading.Thread(target=wait)
    waiter.start()
    until(lambda: client._runtime().session.watcher._waiting)
    client.close()
    waiter.join()
    assert errors == ["the client was closed while it waited for a job"]


@either_client
def test_a_refused_job_is_not_sent_again(lab, make):
    client = make(lab)
    client.submit("noop")
    full = {"x-max-length": 0, "x-overflow": "reject-publish"}
    queue = lab.channel.queue_declare("", exclusive=True, arguments=full).method.queue
    lab.channel.queue_bind(queue, lab.names.jobs)
    with pytest.raises(SubmitUnconfirmed, match="may be full"):
        client.submit("noop")
    # The refusal does not wait for a quorum queue to commit its own copy.
    until(lambda: lab.depth(lab.names.queue("default")) >= 2)
    assert lab.depth(lab.names.queue("default")) == 2
