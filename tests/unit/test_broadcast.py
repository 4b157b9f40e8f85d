"""Broadcasts as they are declared, refused and tested with no broker."""

import pytest

from broker_sched import App, ConfigError, InvalidJob, Workflow, current_job
from broker_sched.testing import Capture, run_job


@pytest.fixture
def app():
    return App(url="amqp://localhost")


@pytest.fixture
def task(app):
    return app.task(name="t", queue="own", fair_by="tenant")(lambda tenant=1: current_job().shard)


def test_the_kit_captures_a_broadcast_and_runs_a_shard(app, task):
    with Capture() as captured:
        run = task.broadcast(7)
    (job,) = captured.broadcasts
    assert (job.id, job.args, job.queue, job.fair_key, captured.jobs) == (
        run.id,
        [7],
        None,
        None,
        [],
    )
    assert run_job(app, job, shard=(1, 3)) == [1, 3]


def test_a_scheduled_broadcast_leaves_out_what_the_task_says_for_single_jobs(app, task):
    app.schedule("all", task.prepare(7), every=60, broadcast=True)
    app.schedule("some", task.options(queue="gpu"), every=60, broadcast=True)
    jobs = [schedule.job for schedule in app._registry.schedules.values()]
    assert [(job.queue, job.fair_key) for job in jobs] == [(None, None), ("gpu", None)]


def test_what_a_broadcast_cannot_do_is_refused(app, task):
    with pytest.raises(InvalidJob, match="takes no fair_key"):
        task.options(fair_key="a").broadcast()
    flow = Workflow("w")
    flow.step("a", task)
    with pytest.raises(ConfigError, match="not a workflow"):
        app.schedule("s", flow, every=60, broadcast=True)
