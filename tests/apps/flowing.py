"""The sample app, and tasks that release 0.1 could not define."""

import asyncio
import os
import signal

from sample import ONCE, QUICKLY, app, gated, gated_async, note

from broker_sched import Batch, GiveUp, Limit, current_job


@app.task(name="fair", fair_by="tenant")
def fair(tenant):
    return gated(tenant)


def invert_all(numbers: list[int]) -> list[float | Exception]:
    note("batch", numbers)
    assert [
        job.meta.get("number", n) for job, n in zip(current_job().batch, numbers, strict=True)
    ] == numbers
    if 13 in numbers:
        raise GiveUp("it spoils the whole call")
    if 666 in numbers:
        os.kill(os.getpid(), signal.SIGKILL)
    return [1 / number if number else ZeroDivisionError("zero") for number in numbers]


async def invert_all_async(numbers: list[int]) -> list[float | Exception]:
    await asyncio.sleep(0)
    return invert_all(numbers)


FIVE = Batch(size=5, wait=600)
app.task(name="batch.thread", batch=FIVE, retry=ONCE)(invert_all)
app.task(name="batch.asyncio", batch=FIVE, retry=ONCE)(invert_all_async)
app.task(name="batch.process", batch=FIVE, retry=ONCE, executor="process")(invert_all)
app.task(name="batch.large", batch=Batch(size=300, wait=600))(invert_all)
app.task(name="batch.other", batch=Batch(size=300, wait=600))(invert_all)
app.task(name="batch.soon", batch=Batch(size=300, wait=0.1), retry=QUICKLY)(invert_all)
app.task(name="batch.limited", batch=Batch(300, 0.1), limits=[Limit("few", concurrency=3)])(
    invert_all
)


app.task(name="batch.second", batch=Batch(size=300, wait=1))(invert_all)


@app.task(name="batch.bulky", batch=Batch(size=200, wait=600), executor="process")
def bulky(sizes):
    return ["x" * size for size in sizes]


@app.task(name="batch.gated", batch=Batch(size=2, wait=600))
async def gated_batch(labels):
    await gated_async(labels)


def where(label, failures=0, gate=None):
    note("start", label)
    if gate is not None:
        gated("held", gate)
    if current_job().attempt <= failures:
        raise ValueError("not yet")
    return [label, current_job().shard]


app.task(name="where", retry=QUICKLY)(where)
app.task(name="where.in.child", executor="process")(where)
app.task(
    name="where.in.turn", limits=[Limit("one", concurrency=1)], fair_by="label", retry=QUICKLY
)(where)
