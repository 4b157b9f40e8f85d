"""Apart from `ours`, which release 0.1 must be able to import."""

import time

from broker_sched import App

app = App()


def same(number: int) -> int:
    return number


@app.durable(name="loop")
def loop(steps, count):
    began = time.perf_counter()
    for number in range(count):
        steps.run("step", same, number)
    return time.perf_counter() - began


async def same_async(number: int) -> int:
    return number


@app.durable(name="loop_async")
async def loop_async(steps, count):
    for number in range(count):
        await steps.run("step", same_async, number)


@app.durable(name="naps")
def naps(steps, count, seconds):
    for _ in range(count):
        steps.sleep("nap", seconds)


@app.durable(name="listen")
def listen(steps):
    sent = steps.wait_for("go")
    return time.time() - sent
