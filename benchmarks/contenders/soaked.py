"""The app of `benchmarks.soak`. Run as a program, it submits the mix until it is stopped."""

import itertools
import logging
import time

from broker_sched import App, Limit, Retry, Workflow, current_job

app = App("soak")
log = logging.getLogger(__name__)


def same(number: int) -> int:
    return number


def _task(name, **options):
    return app.task(name=name, **options)(lambda number: number)


plain = _task("plain")
timed = _task("timed")
keyed = _task("keyed")
labelled = _task("labelled")
step = _task("step")
tick = _task("tick")
fair = _task("fair", fair_by="number")
limited = _task(
    "limited",
    limits=[Limit("one", concurrency=1, per="number"), Limit("pace", rate="10/s", per="number")],
)
app.schedule("tick", tick.prepare(0), every=1)


@app.task(name="failing", retry=Retry(max_retries=0))
def failing(number):
    raise ValueError(number)


@app.task(name="retried", retry=Retry(max_retries=1))
def retried(number):
    if current_job().attempt == 1:
        raise OSError(number)


@app.task(name="logging")
async def logs(number):
    for line in range(3):
        log.info("line %d of job %d", line, number)


@app.durable(name="durable")
def durable(steps, number):
    steps.run("before", same, number)
    steps.sleep("nap", 1)
    return steps.wait_for("go")


def _submit_a_second(second, workflow):
    """About 100 jobs, with a pause after each submit. No key or label comes back later."""
    function = durable.submit(second)
    yield
    app.submit_run(workflow)
    yield
    for number in range(second * 5, second * 5 + 5):
        for task in (
            *[plain] * 8,
            *[keyed.options(key=f"key-{number}")] * 2,  # The second is a duplicate.
            *[limited] * 2,  # The second waits for the first.
            *[fair] * 2,
            timed.options(delay=1 + number % 5),
            labelled.options(meta={"tenant": number}),
            failing,
            retried,
            logs,
        ):
            task.submit(number)
            yield
    function.signal("go", second)


def _submit_for_ever():
    workflow = Workflow("soak")
    first = workflow.step("first", step, 0)
    middle = [workflow.step(name, step, first) for name in ("left", "right")]
    workflow.step("join", step, middle)
    due = time.monotonic()
    for second in itertools.count():
        for _ in _submit_a_second(second, workflow):
            due = max(due + 0.01, time.monotonic() - 1)  # No long burst makes up for a stall.
            time.sleep(max(due - time.monotonic(), 0))


if __name__ == "__main__":
    _submit_for_ever()
