import itertools
import json
import time
from datetime import timedelta

import pytest

from broker_sched import JobFailed, Limit, Retry, RetryLater, Workflow, current_job
from broker_sched.protocol.message import is_anchor
from tests.support.lab import until


def waits(status):
    pairs = itertools.pairwise(status.attempts)
    return [(later.started_at - earlier.finished_at).total_seconds() for earlier, later in pairs]


def test_thirty_retries_do_not_grow_the_headers(lab):
    lab.fleet()
    tap = lab.inbox()
    lab.channel.queue_bind(tap, lab.names.route, "default")
    job = lab.client.submit("fail", args=["a", 30], max_retries=30)
    assert job.result(60) == len(lab.started()) == len(job.status().attempts) == 31
    sizes = []
    while len(sizes) < 31:
        properties, body = lab.receive(tap)
        if not is_anchor(properties.type, body):
            sizes.append(len(b"".join(properties.encode())))
    assert len(set(sizes[1:])) == 1


def test_backoff_grows_and_is_never_early(lab):
    app = lab.app()

    @app.task(retry=Retry(max_retries=3, delay=0.15, jitter=False))
    def fail():
        raise OSError(f"attempt {current_job().attempt}")

    with app.running():
        letters = lab.inbox(lab.names.dead)
        job = fail.submit()
        with pytest.raises(JobFailed, match="OSError: attempt 4") as failed:
            job.result(30)
    status = failed.value.status
    assert all(wait >= least for wait, least in zip(waits(status), [0.15, 0.3, 0.6], strict=True))
    assert [a.error.message for a in status.attempts] == [f"attempt {n}" for n in (1, 2, 3, 4)]
    assert "in fail" in status.error.traceback
    assert "broker_sched/" not in status.error.traceback
    properties, body = lab.receive(letters)
    assert (properties.headers["reason"], json.loads(body)["id"]) == ("exception", job.id)


def test_a_long_backoff_holds_up_no_short_one(lab):
    app = lab.app()

    @app.task
    def later(seconds: float):
        if current_job().attempt == 1:
            raise RetryLater(seconds)

    with app.running():
        hour = later.submit(3600)
        until(lambda: hour.status().state == "retrying")
        second = later.submit(1)
        second.result(30)
        assert waits(second.status())[0] >= 1
        status = hour.status()
    assert status.state == "retrying"
    assert round((status.retry_at - status.finished_at).total_seconds()) == 3600


def test_named_exceptions_are_not_retried(lab):
    app = lab.app()

    @app.task(retry=Retry(give_up_on=LookupError))
    async def find():
        raise KeyError("gone")

    with app.running():
        status = lab.ended(find.submit())
    assert (status["reason"], len(status["attempts"])) == ("not_retryable", 1)


def test_a_retry_keeps_the_publishers_properties_and_takes_the_bodys_priority(lab):
    lab.fleet()
    letters = lab.inbox(lab.names.dead)
    job = {"task": "fail", "args": ["a"], "max_retries": 1, "priority": "high"}
    lab.publish(job, priority=2, headers={"traceparent": "00-a-b-01"}, expiration="60000")
    properties, body = lab.receive(letters)
    assert (properties.priority, properties.headers["traceparent"]) == (7, "00-a-b-01")
    assert json.loads(body) == job


def test_an_unknown_task_waits_for_a_newer_worker(lab):
    lab.fleet()
    job = lab.client.submit("brand.new", max_retries=0)
    until(lambda: job.status().reason == "unknown_task")
    assert job.status().state == "retrying"
    app = lab.app()
    app.task(name="brand.new")(lambda: current_job().attempt)
    with app.running():
        assert job.result(100) == 1


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"task": "sleeep"}, "did you mean 'sleep'"),
        ({"task": "noop", "v": 2, "new": 1}, "version 2"),
    ],
)
def test_an_unknown_task_is_dead_lettered_after_a_while(lab, job, cause):
    lab.fleet(unknown_task_timeout=1.2)
    lab.publish(job, message_id="a")
    status = lab.ended("a")
    assert status["reason"] == "unknown_task"
    assert cause in status["error"]["message"]
    final = lab.client.job("a").status()
    assert (final.finished_at - final.submitted_at).total_seconds() >= 1


def test_a_wait_beyond_the_ladder_is_held_by_the_server_and_frees_its_permit(on_both):
    app = on_both.app()

    @app.task(limits=[Limit("one", concurrency=1)], retry=Retry(max_retries=1, delay=0.1))
    def poll(days: int) -> list[int]:
        job = current_job()
        if job.attempt == 1 and days:
            raise RetryLater(timedelta(days=days), spend_retry=False)
        if job.attempt == 2:
            raise OSError
        return [job.attempt, job.max_retries]

    flow = Workflow("w")
    flow.step("after", poll, 0).after(flow.step("waits", poll, 2))
    with app.running():
        run, doomed = app.submit_run(flow), poll.options(priority=9).submit(400)
        for job, days in ((run.job("waits"), 2), (doomed, 400)):
            until(lambda job=job: job.status().state == "scheduled")
            status = job.status()
            assert (
                round((status.run_at - status.attempts[0].finished_at).total_seconds())
                == days * 86_400
            )
        assert (doomed.status().priority, doomed.cancel()) == (9, "cancelled")
        assert poll.submit(0).result(30) == [1, 1]
        run.job("waits").move(delay=0)
        assert run.result(30) == {"waits": [3, 2], "after": [1, 1]}


def test_a_plain_job_waits_for_days_and_as_often_as_it_likes(lab):
    app = lab.app()

    @app.task(retry=Retry(max_retries=0))
    async def poll() -> int:
        if (attempt := current_job().attempt) < 5:
            raise RetryLater(timedelta(days=2) if attempt == 3 else 0, spend_retry=False)
        return attempt

    with app.running():
        job = poll.submit()
        until(lambda: job.status().state == "scheduled")
        job.move(delay=0)
        assert job.result(30) == 5


def test_a_further_argument_waits_for_a_newer_worker(lab):
    lab.fleet()
    job = lab.client.submit("add", args=[1, 2], kwargs={"c": 3}, max_retries=0)
    until(lambda: job.status().reason == "invalid_arguments")
    assert job.status().state == "retrying"
    app = lab.app()
    app.task(name="add")(lambda a, b, c=0: [a + b + c, current_job().attempt])
    with app.running():
        assert job.result(100) == [6, 1]


def test_a_job_that_waits_for_a_newer_worker_holds_no_permit_and_gives_up_in_time(lab):
    lab.fleet(unknown_task_timeout=4)
    lab.open_gate("open")
    job = lab.client.submit("exclusive", args=["new"], kwargs={"colour": "red"})
    until(lambda: job.status().reason == "invalid_arguments")
    valid = lab.ended(lab.client.submit("exclusive", args=["valid"]))
    given_up = lab.ended(job)
    assert (valid["state"], given_up["reason"]) == ("succeeded", "invalid_arguments")
    assert valid["finished_at"] < given_up["finished_at"]


def test_a_further_argument_that_no_worker_takes_is_dead_lettered(lab):
    lab.fleet(unknown_task_timeout=0.5)
    status = lab.ended(lab.client.submit("add", args=[1, 2, 3]))
    assert (status["state"], status["reason"]) == ("failed", "invalid_arguments")


def test_retries_of_high_priority_hold_up_no_others(lab):
    app = lab.app()
    returned = []

    @app.task
    def once(label: str):
        if current_job().attempt == 1:
            raise RetryLater(1.6)
        returned.append(label)

    with app.running():
        tap = lab.inbox()
        lab.channel.queue_bind(tap, lab.names.route, "default")
        urgent = once.options(priority="high")
        plain = once.submit_many([("plain",)] * 20)
        until(lambda: all(job.status().state != "queued" for job in plain))
        # These expire later, so none may come back first.
        until(lambda: time.time() > plain[-1].status().attempts[0].finished_at.timestamp() + 0.8)
        last = urgent.submit_many([("high",)] * 4)[-1]
        last.result(30)
    assert returned == ["plain"] * 20 + ["high"] * 4
    seen = [lab.receive(tap) for _ in range(lab.depth(tap))]
    assert [p.priority for p, body in seen if b"high" in body] == [7] * 8
