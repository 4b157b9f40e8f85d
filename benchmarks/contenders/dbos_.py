"""DBOS, for `benchmarks.durable`. It runs its workflows in the process that starts them.

That spares it a queue, whose polling would cost it more than it gains.
"""

import json
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS


@DBOS.step()
def step(number):
    return number


@DBOS.workflow()
def loop(count):
    began = time.perf_counter()
    for number in range(count):
        step(number)
    return time.perf_counter() - began


def many(count, threads):
    with ThreadPoolExecutor(threads) as pool:
        began = time.time()
        list(pool.map(loop, [10] * count))
    return began, time.time()


if __name__ == "__main__":
    url = os.environ["BROKER_SCHED_DATABASE_URL"]
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    DBOS.launch()
    loop(20)
    if sys.argv[1] == "alone":
        print(json.dumps(statistics.median(loop(200) / 200 for _ in range(5))))
    else:
        count, threads, start_at = map(float, sys.argv[2:])
        time.sleep(max(start_at - time.time(), 0))
        print(json.dumps(many(int(count), int(threads))))
    DBOS.destroy()
