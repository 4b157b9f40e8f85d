"""The sample app, and durable functions. Each step notes its label in the ledger."""

import asyncio
import time
from datetime import date

from sample import LAB, ONCE, QUICKLY, add, app, gated, note

from broker_sched import (
    Cancelled,
    Limit,
    Retry,
    RetryLater,
    SignalTimeout,
    Skip,
    StepFailed,
    Workflow,
    current_job,
)


def mark(label):
    note("start", label)
    return label


def new_year() -> date:
    return date(2030, 1, 1)


def fail_until(label, gate):
    mark(label)
    if not (LAB / f"gate-{gate}").exists():
        raise ValueError("not yet")
    return label


def order(steps, label, timeout=600):
    day = steps.run("day", new_year)
    steps.run("charge", mark, f"{label} charge")
    try:
        answer = steps.wait_for("approval", timeout=timeout)
    except SignalTimeout:
        return steps.run("refund", mark, f"{label} refund")
    except Cancelled:
        steps.sleep("before refund", 0.01)
        steps.run("refund", mark, f"{label} refund")
        raise
    steps.sleep("cool-off", 0.05)
    return [day.year, answer, steps.call("sum", add.prepare(1, 2)), current_job().attempt]


app.durable(name="order")(order)
app.durable(name="order.in.child", timeout=60)(order)
app.durable(name="order.limited", limits=[Limit("one", concurrency=1)], fair_by="label")(order)
app.durable(name="order.rated", limits=[Limit("hourly", rate="1/h")])(order)


@app.durable(name="side.by.side")
async def side_by_side(steps):
    async def slow():
        await asyncio.sleep(0.2)
        return mark("slow")

    async def two_steps():
        return [await steps.run("slow", slow), await steps.run("next", mark, "next")]

    return await asyncio.gather(steps.wait_for("go"), two_steps(), steps.sleep("nap", 0.01))


@app.durable(name="tree")
def tree(steps, depth: int) -> int:
    return 1 + sum(steps.gather("below", [tree.prepare(depth - 1) for _ in range(2 * bool(depth))]))


def stepping(steps, gate="open", timeout=None):
    try:
        steps.run("first", mark, "first")
        steps.run("held", gated, "held", gate)
        return steps.run("last", mark, "last")
    except Cancelled:
        steps.run("undo", mark, "undo")
        raise


app.durable(name="stepping")(stepping)
app.durable(name="stepping.in.child", timeout=60)(stepping)


@app.durable(name="paused.twice")
def paused_twice(steps):
    steps.run("before", gated, "before", "before")
    numbers = [steps.run("number", mark, number) for number in range(6)]
    steps.run("after", gated, "after", "after")
    return numbers


@app.durable(name="fragile", retry=ONCE)
def fragile(steps, compensates=False):
    steps.run("first", mark, "first")
    try:
        return steps.run("second", fail_until, "second", "mended", retry=Retry(1, delay=0.05))
    except StepFailed:
        if compensates:
            steps.run("undo", mark, "undo")
        raise


@app.durable(name="flaky.outside", retry=QUICKLY)
def flaky_outside(steps):
    steps.run("first", mark, "first")
    if current_job().attempt < 3:
        raise ValueError("outside any step")
    return current_job().attempt


@app.durable(name="parent")
def parent(steps, children, return_exceptions=False):
    results = steps.gather("children", children, return_exceptions=return_exceptions)
    return [each.type if isinstance(each, StepFailed) else each for each in results]


@app.durable(name="two.calls")
async def two_calls(steps, first, second):
    try:
        return await asyncio.gather(steps.call("first", first), steps.call("second", second))
    except Cancelled:
        await steps.sleep("pause", 0.2)
        raise


@app.durable(name="polling")
def polling(steps):
    def poll():
        mark("polling")
        while not current_job().cancelled:
            time.sleep(0.01)

    steps.run("poll", poll)


@app.durable(name="interrupted", timeout=1, retry=ONCE)
async def interrupted(steps):
    await steps.run("slow", asyncio.sleep, 0 if (LAB / "gate-mended").exists() else 600)


@app.durable(name="expiring", retry=QUICKLY)
def expiring(steps, until):
    steps.run("first", mark, "first")
    if time.time() < until:
        raise RetryLater(0.2, spend_retry=False)


@app.durable(name="with.workflow")
def with_workflow(steps):
    flow = Workflow("sums")
    flow.step("second", add, flow.step("first", add, flow.param("start"), 1), 10)
    return steps.call("sums", flow, params={"start": 5})


@app.durable(name="counter")
def counter(steps, total: int = 0):
    if (amount := steps.wait_for("add")) is None:
        return total
    return steps.start_over(total + amount)


@app.durable(name="bulky")
def bulky(steps, count):
    sizes = [len(steps.run("fill", lambda: "x" * 200_000)) for _ in range(count)]
    steps.sleep("nap", 0.01)
    return sum(sizes)


@app.task(name="only.odd")
def only_odd(number):
    if number % 2 == 0:
        raise Skip("it is even")
    return {"numbers": [number, number + 1]}
