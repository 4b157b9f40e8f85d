import asyncio
import dataclasses
import json
import queue
import threading
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pydantic
import pytest

from broker_sched import (
    BrokerSchedError,
    InvalidJob,
    JobFailed,
    JobNotFound,
    Priority,
    ResultTimeout,
    Retry,
    ServerUnavailable,
    Workflow,
    current_job,
)
from tests.support.clients import either_client
from tests.support.lab import until


class Order(pydantic.BaseModel):
    id: uuid.UUID
    total: Decimal
    token: pydantic.SecretStr
    buyer: int = pydantic.Field(0, serialization_alias="buyerId")


@dataclasses.dataclass
class Receipt:
    order: Order
    due: datetime
    kinds: list[str]


@pytest.fixture
def app(lab):
    return lab.app()


def test_a_job_runs_and_is_recorded(app):
    @app.task
    def add(a: int, b: int = 1) -> int:
        return a + b

    with app.running():
        job = add.options(description="sum", meta={"tenant": "acme"}).submit(2, b=3)
        assert job.result(timeout=30) == 5
        assert app.job(job.id).result(timeout=0) == 5
        status = job.status()
    assert add(1) == 2
    assert (status.task, status.state, status.queue) == (f"{__name__}.add", "succeeded", "default")
    assert (status.result, status.priority, status.job["meta"]) == (5, 4, {"tenant": "acme"})
    assert status.submitted_at <= status.picked_at <= status.started_at <= status.finished_at
    assert [(a.attempt, a.state, a.worker) for a in status.attempts] == [
        (1, "succeeded", status.worker)
    ]


def test_values_follow_the_hints_both_ways(app):
    @app.task
    def bill(order: Order, at: datetime, *fees: Decimal, raw: bytes) -> Receipt:
        kinds = [type(v).__name__ for v in (order, order.id, at, *fees, raw)]
        return Receipt(order, at + timedelta(days=1), kinds)

    order = Order(id=uuid.uuid4(), total=Decimal("0.10"), token="hunter2", buyer=7)
    with app.running():
        job = bill.submit(order, datetime(2027, 1, 1, tzinfo=UTC), Decimal(1), raw=b"\xff")
        receipt = job.result(timeout=30)
        shown = job.status().job
    kinds = ["Order", "UUID", "datetime", "Decimal", "bytes"]
    assert receipt == Receipt(order, datetime(2027, 1, 2, tzinfo=UTC), kinds)
    assert shown["args"][0]["token"] == "***"


def test_submit_many_keeps_the_order_over_several_windows(app):
    @app.task
    async def double(n: int) -> int:
        return 2 * n

    done = queue.SimpleQueue()
    with app.running():
        jobs = double.submit_many([(n,) if n % 2 else {"n": n} for n in range(2200)])
        for job in jobs:
            job.add_done_callback(done.put)
        assert {done.get(timeout=30) for _ in jobs} == set(jobs)
        assert [job.result() for job in jobs] == list(range(0, 4400, 2))
        assert double.submit_many([]) == []


def test_one_bad_item_submits_nothing(app, lab):
    @app.task
    def double(n: int) -> int: ...

    double.submit(1)
    with pytest.raises(InvalidJob, match=r"item 1: .*argument 'n'.*No job was submitted"):
        double.submit_many([(1,), ("two",)])
    with pytest.raises(InvalidJob, match="tuple of arguments"):
        double.submit_many([1])
    with pytest.raises(InvalidJob, match="share one id"):
        double.options(id="a").submit_many([(1,)])
    with pytest.raises(InvalidJob, match="item 1"):
        app.submit_many([double.prepare(1), {"tsak": "x"}])
    assert lab.depth(lab.names.queue("default")) == 1


def test_submit_async(app):
    @app.task
    async def greet(name: str) -> str:
        return f"hello {name}"

    async def main():
        job, done = await greet.submit_async("you"), asyncio.Queue()
        job.add_done_callback(done.put)
        assert await (await done.get()).result() == "hello you"
        return (await job.status()).state

    with app.running():
        assert asyncio.run(main()) == "succeeded"


def test_a_prepared_job_keeps_its_id_and_options_through_json(app):
    @app.task(queue="mail", priority=Priority.HIGH)
    def when(day: datetime) -> datetime:
        return day

    day = datetime(2027, 1, 1, tzinfo=UTC)
    prepared = when.prepare(day)
    with app.running():
        with pytest.raises(JobNotFound):
            app.job(prepared.id).result(timeout=30)
        with pytest.raises(JobNotFound):
            app.job(prepared.id).status()
        job = app.submit(json.loads(json.dumps(prepared.to_dict())))
        assert (job.id, job.result(timeout=30)) == (prepared.id, day)
        assert (job.status().queue, job.status().priority) == ("mail", 7)
        assert app.submit_many([when.prepare(day)])[0].result(timeout=30) == day


def test_a_running_job_shows_its_progress(app):
    go = threading.Event()

    @app.task
    def slow():
        job = current_job()
        job.progress(3, 10, "rows")
        go.wait()
        return [job.id, job.attempt, job.queue, job.meta]

    with app.running():
        job = slow.options(id="order 17", meta={"a": 1}).submit()
        try:
            progress = until(lambda: job.status().progress)
            assert (progress.done, progress.total, progress.message) == (3, 10, "rows")
            assert [a.state for a in job.status().attempts] == [job.status().state] == ["running"]
            with pytest.raises(ResultTimeout):
                job.result(timeout=0.05)
        finally:
            go.set()
        assert job.result(timeout=30) == ["order 17", 1, "default", {"a": 1}]
    with pytest.raises(BrokerSchedError, match="direct call"):
        slow()


def test_done_callbacks_see_failures_and_survive_each_other(app):
    @app.task(retry=Retry(max_retries=0))
    def broken():
        raise ValueError("no")

    seen = queue.SimpleQueue()

    def look(job):
        try:
            job.result()
        except JobFailed as error:
            seen.put(error)

    with app.running():
        job = broken.submit()
        job.add_done_callback(lambda _: 1 / 0)
        job.add_done_callback(look)
        error = seen.get(timeout=30)
    assert str(error) == f"job {job.id} failed: ValueError: no"
    assert 'raise ValueError("no")' in error.__notes__[0]


def test_running_works_off_the_queue_and_what_tasks_submit(app):
    seen = []

    @app.task
    def count_down(n: int):
        seen.append(n)
        if n:
            count_down.submit(n - 1)

    with app.running():
        count_down.submit(20)
    assert seen == list(range(20, -1, -1))


def test_running_uses_a_server_that_is_there(app, lab):
    lab.server()
    job = app.task(name="one")(lambda: 1).submit()
    with app.running():
        pass
    assert lab.ended(job)["result"] == 1


def test_jobs_run_with_no_server_and_are_recorded_later(lab):
    lab.worker()
    client = lab.new_client(request_timeout=0.3)
    job = client.submit("fail", args=["a", 1])
    until(lambda: len(lab.started()) == 2)
    with pytest.raises(ServerUnavailable, match="broker-sched server"):
        job.status()
    with pytest.raises(ResultTimeout, match="server"):
        job.result(timeout=0.2)
    lab.server()
    assert job.result(timeout=30) == 2


@either_client
def test_a_submit_by_name_can_ask_for_the_tasks_own_queue_and_priority(lab, cli, make):
    app = lab.app(queue="mail")
    app.task(name="send", priority="high")(lambda: None)
    app.task(name="plain", queue="default")(lambda: None)
    lab.server()
    client = make(lab)
    with pytest.raises(JobNotFound, match="no worker or server has told"):
        client.submit("send", task_defaults=True)
    with app.running():
        asking = {"task": "send", "task_defaults": True}
        ids = [
            client.submit("send", task_defaults=True).id,
            cli("submit", "send", "--task-defaults").stdout.strip(),
            client.request("jobs.submit", asking)["id"],
            *(job.id for job in client.submit_many([asking | {"priority": 2}, {"task": "send"}])),
            client.submit("plain", task_defaults=True).id,
        ]
        routes = [(status["queue"], status["priority"]) for status in map(lab.ended, ids)]
    assert routes == [("mail", 7)] * 3 + [("mail", 2), ("default", 4), ("default", 4)]


def test_each_blocking_call_of_an_app_has_an_async_twin(lab):
    app = lab.app()

    @app.task
    def day(number: int) -> date:
        return date(2027, 1, number)

    flow = Workflow("w")
    flow.step("only", day, 5)

    async def main():
        async with app.running_async():
            jobs = [
                await app.submit_async(day.prepare(1)),
                *await app.submit_many_async([day.prepare(2)]),
                *await day.submit_many_async([(3,), (4,)]),
            ]
            assert [(await job.result(30)).day for job in jobs] == [1, 2, 3, 4]
            assert await app.job_async(jobs[0].id).result(30) == "2027-01-01"
            run = await app.submit_run_async(flow)
            assert await app.get_run_async(run.id).result(30) == {"only": "2027-01-05"}
            assert (await app.stats_async()).total == 5

    asyncio.run(main())
