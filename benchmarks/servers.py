"""Two and four servers against one, on many independent runs and limits.

Two cores cannot show that directly. So a proxy delays what the servers send to the database, which
makes its round trip the limit. Each server has the same connections and the same batch size.
"""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from benchmarks.harness import Harness, until
from broker_sched.loops import LoopThread
from tests.support.postgres import Postgres

ROUND_TRIP = 0.005
RUNS = 48
_STEPS = {"a": {"task": "nothing"}, "b": {"task": "nothing", "after": "a"}}


def run(url):
    with Postgres() as postgres:
        seconds = {count: _measure(url, postgres.new_database(), count) for count in (1, 2, 4)}
    print(f"{RUNS} runs of two steps, and two jobs under each of {RUNS} limits")
    for count, took in seconds.items():
        print(f"  servers: {count}, {took:.1f} s, {seconds[1] / took:.2f}x")


def _measure(url, database_url, count):
    with _delayed(database_url) as slow_url, Harness(url, 0, database_url=database_url) as harness:
        harness.env["BROKER_SCHED_DATABASE_URL"] = slow_url
        for started in range(1, count + 1):
            harness.server()
            log = harness.folder / "log"
            until(lambda n=started, log=log: log.read_text().count("server is ready") == n)
        harness.worker()
        harness.client.submit("nothing").result(60)

        def submit(number):
            harness.client.submit_run({"name": "w", "steps": _STEPS})
            harness.client.submit_many([{"task": "limited", "args": [number]}] * 2)

        began = time.time()
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(submit, range(RUNS)))
        done = "SELECT count(*) FROM runs WHERE state = 'succeeded'"
        until(lambda: harness.count("succeeded") == 4 * RUNS + 1 and harness.query(done) == RUNS)
        return time.time() - began


@contextlib.contextmanager
def _delayed(database_url):
    behind = urlsplit(database_url)

    async def pass_on(reader, writer, delay):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                await asyncio.sleep(delay)
                writer.write(data)

    async def serve(reader, writer):
        answers, requests = await asyncio.open_connection(behind.hostname, behind.port)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(pass_on(reader, requests, ROUND_TRIP), pass_on(answers, writer, 0))

    thread = LoopThread("proxy")
    proxy = thread.run(asyncio.start_server(serve, "127.0.0.1", 0))
    try:
        yield database_url.replace(f":{behind.port}/", f":{proxy.sockets[0].getsockname()[1]}/")
    finally:
        thread.stop()
