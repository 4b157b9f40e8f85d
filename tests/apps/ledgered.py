"""The fault suite's tasks. Each execution notes its start and its end outside the scheduler."""

import asyncio
import contextlib
import itertools
import json
import os
import time

from broker_sched import App, Batch, Limit, Retry, current_job

app = App()
_ledger = os.open(f"{os.environ['LAB']}/executions", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
_numbers = itertools.count()


@contextlib.contextmanager
def noted(label=None, job=None):
    job = job or current_job()
    which = [f"{os.getpid()}-{next(_numbers)}", job.id, job.task, job.attempt, label]
    os.write(_ledger, f"{json.dumps([*which, time.time()])}\n".encode())
    try:
        yield job
    finally:
        os.write(_ledger, f"{json.dumps([*which, time.time()])}\n".encode())


@app.task(name="plain")
def plain(seconds=0):
    with noted() as job:
        time.sleep(seconds)
        return job.id


@app.task(name="plain.async")
async def plain_async(seconds=0):
    with noted() as job:
        await asyncio.sleep(seconds)
        return job.id


@app.task(name="flaky", retry=Retry(max_retries=2, delay=0.2))
def flaky(failures):
    with noted() as job:
        if job.attempt <= failures:
            raise ValueError("as planned")
        return job.id


@app.task(name="step")
def step(*inputs, run, name):
    with noted([run, f"{name}{inputs[0]}" if name == "item" else name]) as job:
        time.sleep(0.02)
        return job.id


@app.task(name="tick")
def tick():
    with noted(current_job().tick.timestamp()) as job:
        return job.id


@app.task(name="batched", batch=Batch(size=10, wait=0.2))
def batched(seconds: list[float]):
    with contextlib.ExitStack() as stack:
        ids = [stack.enter_context(noted(job=job)).id for job in current_job().batch]
        time.sleep(max(seconds))
        return ids


@app.task(name="versioned")
def versioned(key, version):
    with noted([key, version]):
        time.sleep(0.2)


@app.task(name="shard")
def shard(run):
    with noted([run, os.getpid(), *current_job().shard]):
        time.sleep(0.02)


def link(name, earlier):
    """Its result has all the results before it, so a journal that mixes two executions shows."""
    with noted([name, earlier]):
        time.sleep(0.1)
        return [*earlier, f"{os.getpid()}-{next(_numbers)}"]


@app.durable(name="lasting")
def lasting(steps):
    chain = []
    for name in "abc":
        chain = steps.run(name, link, name, chain)
    payloads = [steps.wait_for("go") for _ in range(2)]
    chain = steps.run("d", link, "d", chain)
    steps.sleep("nap", 0.3)
    steps.gather("children", [plain.prepare(), batched.prepare(0)])
    return [steps.run("e", link, "e", chain), payloads]


app.task(name="fair", fair_by="meta.tenant")(plain.__wrapped__)
app.task(name="two.at.once", limits=[Limit("pair", concurrency=2)])(plain.__wrapped__)
app.task(name="twenty.a.second", limits=[Limit("pace", rate="20/s")])(plain.__wrapped__)

if os.environ.get("ACKNOWLEDGE_EARLY"):  # The bug that the checker must be able to see.
    from broker_sched.amqp.acks import Acks
    from broker_sched.worker.delivery import Delivery

    def _acknowledge_on_arrival(self, *args, read=Delivery.read):
        self.acks.channel.pika.basic_ack(self.tag)
        return read(self, *args)

    Delivery.read = _acknowledge_on_arrival
    Acks.ack = lambda self, tags: [self.unsettled.pop(tag) for tag in tags]
