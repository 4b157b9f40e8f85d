import asyncio
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pytest

from broker_sched import App, ConfigError, InvalidJob, RequestFailed, Workflow, current_job
from broker_sched.testing import run_job, run_job_async

app = App()


@app.task(name="price", queue="other")
def price(amount: Decimal, times: int = 1) -> Decimal:
    job = current_job()
    job.progress(1, 2, "half")
    if job.attempt < 2 and not times:
        raise ZeroDivisionError("no items")
    return amount * times


@app.task(name="context")
async def context() -> dict:
    job = current_job()
    return {"id": job.id, "attempt": job.attempt, "cancelled": job.cancelled, "meta": job.meta}


@app.task(name="slow", timeout=0.01)
async def slow() -> None:
    await asyncio.Event().wait()


@app.task(name="odd")
def odd() -> int:
    return object()


def test_a_job_runs_here_with_its_types_and_context():
    seen = []
    job = {"task": "price", "args": ["1.10", 3]}
    assert run_job(app, job, on_progress=seen.append) == Decimal("3.30")
    assert [(each.done, each.total, each.message) for each in seen] == [(1, 2, "half")]
    job = context.options(id="j1", meta={"a": 1}).prepare()
    wanted = {"id": "j1", "attempt": 3, "cancelled": True, "meta": {"a": 1}}
    assert run_job(app, job, attempt=3, cancelled=True) == wanted


def test_it_raises_what_the_task_raised_or_what_a_worker_would_refuse():
    with pytest.raises(ZeroDivisionError, match="no items"):
        run_job(app, price.prepare(Decimal(1), 0))
    assert run_job(app, price.prepare(Decimal(1), 0), attempt=2) == 0
    with pytest.raises(TimeoutError):
        run_job(app, slow.prepare())
    with pytest.raises(InvalidJob, match="the result does not fit"):
        run_job(app, odd.prepare())
    with pytest.raises(InvalidJob, match="'amount'"):
        run_job(app, {"task": "price", "args": ["much"]})
    with pytest.raises(InvalidJob, match="did you mean 'price'"):
        run_job(app, {"task": "prize"})


def test_on_a_running_loop():
    async def main():
        with pytest.raises(ConfigError, match="run_job_async"):
            run_job(app, context.prepare())
        plain = await run_job_async(app, price.prepare(Decimal(2)))
        return plain, (await run_job_async(app, context.prepare()))["attempt"]

    assert asyncio.run(main()) == (2, 1)


def test_captured_jobs_are_matched_by_argument_and_field(sched_capture):
    noon = datetime(2030, 1, 1, 12, tzinfo=UTC)
    price.options(priority="high", run_at=noon, key="k").submit(Decimal("1.5"))
    asyncio.run(price.submit_async(amount=Decimal(2), times=4))
    in_berlin = noon.astimezone(timezone(timedelta(hours=1)))
    job = sched_capture.assert_submitted(price, {"times": 1}, priority=7, run_at=in_berlin)
    assert run_job(app, job) == Decimal("1.5")
    sched_capture.assert_submitted(price, {"amount": Decimal(2)}, queue="other")
    sched_capture.assert_not_submitted("context")
    with pytest.raises(AssertionError, match=r"(?s)expected one job .* found 2\n.*\"key\": \"k\""):
        sched_capture.assert_submitted(price)
    with pytest.raises(AssertionError, match="expected no job of 'price' with key='k'"):
        sched_capture.assert_not_submitted(price, key="k")


def test_a_misspelt_expectation_cannot_pass(sched_capture):
    with pytest.raises(InvalidJob, match="did you mean 'amount'"):
        sched_capture.assert_not_submitted(price, {"amont": 1})
    with pytest.raises(InvalidJob, match="did you mean 'priority'"):
        sched_capture.assert_not_submitted(price, priorty=1)


def test_runs_and_cancels_are_captured_and_results_are_refused(sched_capture):
    flow = Workflow("report", params={"day": 0})
    flow.step("first", context)
    run = app.submit_run(flow, params={"day": 1})
    assert [(each["id"], each["params"]) for each in sched_capture.runs] == [(run.id, {"day": 1})]
    price.cancel(key="k")
    assert sched_capture.cancels == [{"task": "price", "key": "k"}]
    with pytest.raises(RequestFailed, match="sched_start"):
        context.submit().result(timeout=5)


@pytest.mark.parametrize("again", [False, True])
def test_each_test_gets_a_fleet_of_its_own(sched_start, again):
    sched_start(app)
    assert price.options(key="the same").submit(Decimal(2), 1 + again).result(30) == 2 + 2 * again
