import itertools
import json

import pytest

from broker_sched import JobFailed, Retry, RetryLater, current_job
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
