"""Probes, recycling, and what must not pile up in a worker."""

import os
import re
import signal

import httpx
import psutil

from tests.support.lab import until
from tests.support.proxy import Proxy


def test_a_worker_without_its_broker_is_live_but_not_ready(lab):
    proxy = lab.enter_context(Proxy(lab.url))
    worker = lab.worker("--probes", "0", "--concurrency", "2", url=proxy.url)
    root = re.search(r"the probes are at (\S+)", worker.output)[1]

    def answers():
        return [httpx.get(f"{root}/{probe}").status_code for probe in ("healthz", "readyz")]

    lab.client.submit_many({"task": "gated", "args": [n]} for n in range(2))
    until(lambda: len(lab.started()) == 2 and answers() == [200, 200])
    proxy.is_down = True
    proxy.cut()
    until(lambda: answers() == [200, 503])
    proxy.is_down = False
    until(lambda: answers() == [200, 200])
    worker.popen.send_signal(signal.SIGTERM)
    until(lambda: answers() == [200, 503])
    lab.open_gate("open")
    assert worker.popen.wait(30) == 0


def test_a_process_is_replaced_after_its_jobs_and_a_long_one_ends_first(lab):
    worker = lab.fleet("--max-jobs", "3", "--grace", "0")
    long = lab.client.submit("gated", args=["long"])
    until(lab.started)
    short = lab.client.submit_many({"task": "sleep", "args": [n]} for n in range(7))
    worker.says("draining; jobs running")
    lab.open_gate("open")
    assert [job.result(60) for job in [long, *short]] == ["long", *range(7)]
    pids = [entry["pid"] for entry in lab.ledger()]
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [3, 3, 2]
    assert "starting another" not in worker.output


def test_a_process_is_replaced_above_its_memory(lab):
    worker = lab.fleet("--max-memory", " 300 mb")
    before, _ = lab.client.submit("pool").result(30)
    lab.client.submit("hoard", args=[300]).result(30)
    worker.says("recycling at").says("is ready", times=2)
    assert lab.client.submit("pool").result(30)[0] != before


def test_a_stuck_process_is_killed_by_repeated_signals(lab):
    worker = lab.worker()
    (pid,) = worker.descendants()
    os.kill(pid, signal.SIGSTOP)
    until(lambda: worker.popen.send_signal(signal.SIGTERM) or worker.popen.poll() is not None)
    assert f"killing worker process {pid}" in worker.output


def test_failures_and_reconnects_leave_no_descriptor_or_thread(lab):
    proxy = lab.enter_context(Proxy(lab.url))
    worker = lab.fleet("--concurrency", "1", url=proxy.url)
    process = psutil.Process(*worker.descendants())

    def fail_and_reconnect():
        proxy.cut()
        assert lab.ended(lab.client.submit_many([{"task": "odd", "args": ["exit"]}] * 20)[-1])

    fail_and_reconnect()
    descriptors, threads = process.num_fds(), process.num_threads()
    for _ in range(10):
        fail_and_reconnect()
    until(lambda: process.num_fds() <= descriptors + 2 and process.num_threads() <= threads + 4)
