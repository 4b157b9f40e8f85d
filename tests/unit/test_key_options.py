"""`unique` and `debounce`, as they are given, refused and kept from workers."""

import json
from datetime import timedelta

import pytest

from broker_sched import App, ConfigError, InvalidJob, Workflow
from broker_sched.model import workflow
from broker_sched.model.job import for_workers, new_id, read_job


@pytest.fixture
def app():
    return App(url="amqp://localhost")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"debounce": 5}, "debounce needs a key"),
        ({"unique": "unstarted"}, "unique needs a key"),
        ({"key": "k", "unique": "forever"}, "retained, unfinished or unstarted"),
        ({"key": "k", "debounce_max": 5}, "needs a debounce"),
        ({"key": "k", "debounce": 5, "debounce_max": 4}, "cannot be less"),
        ({"key": "k", "debounce": 5, "delay": 4}, "debounce or delay"),
        ({"key": "k", "debounce": 5, "unique": "retained"}, "debounce or unique"),
        ({"key": "k", "debounce": 0}, "> 0"),
    ],
)
def test_nonsense_is_refused_by_name_and_through_a_task(app, fields, message):
    with pytest.raises(InvalidJob, match=message):
        read_job(json.dumps({"task": "t"} | fields).encode(), 1000)
    with pytest.raises(InvalidJob, match=message):
        app.task(name="t")(lambda: None).options(**fields).prepare()


def test_options_override_a_tasks_defaults_in_any_order(app):
    task = app.task(name="t", debounce="5s", debounce_max=timedelta(minutes=1))(lambda: None)

    def chosen(task):
        job = task.prepare()
        return job.key, job.unique, job.debounce, job.debounce_max

    assert chosen(task.options(priority=1).options(key="k")) == ("k", None, 5, 60)
    assert chosen(task.options(debounce=1).options(key="k")) == ("k", None, 1, 60)
    assert chosen(task.options(key="k", unique=" Unstarted")) == ("k", "unstarted", None, None)
    assert chosen(task.options(debounce=None)) == (None, None, None, None)
    assert chosen(task.options(key="k", unique=None)) == ("k", None, 5, 60)
    once = app.task(name="once", unique="unfinished")(lambda: None)
    assert chosen(once.options(key="k", debounce=None)) == ("k", "unfinished", None, None)
    assert chosen(once.options(key="k", debounce=1)) == ("k", None, 1, None)
    with pytest.raises(InvalidJob, match=r"task 't': debounce needs a key.*options\(key="):
        task.submit()
    with pytest.raises(ConfigError, match="task 'u': unique is retained"):
        app.task(name="u", unique="yes")(lambda: None)


def test_steps_and_ticks_leave_out_a_tasks_defaults_and_refuse_their_own(app):
    task = app.task(name="t", unique="unfinished")(lambda: None)
    app.schedule("s", task, every=60)
    assert app._registry.schedules["s"].job.unique is None
    with pytest.raises(ConfigError, match="needs a key"):
        app.schedule("d", task.options(unique="unstarted"), every=60)

    flow = Workflow("w")
    flow.step("a", task)
    data = flow.to_dict()
    workflow.check(workflow.read_workflow(json.dumps(data).encode()))
    data["steps"]["a"]["debounce"] = 5
    with pytest.raises(InvalidJob, match="step 'a': a step has no key"):
        workflow.check(workflow.read_workflow(json.dumps(data).encode()))


def test_workers_get_the_body_without_the_options_and_otherwise_as_it_was():
    body = rb'{"task": "t", "args": [1.10], "\u0075nique": null, "debounce": 1}'
    assert for_workers(body) == b'{"task":"t","args":[1.10]}'
    for other in (b'{"task": "t", "kwargs": {"unique": 1}}', b'no JSON "unique"'):
        assert for_workers(other) is other


def test_the_ids_of_one_millisecond_are_in_order(monkeypatch):
    times = iter(range(10**18, 10**18 + 2_000_000, 1000))
    monkeypatch.setattr("time.time_ns", lambda: next(times))
    made = [new_id() for _ in range(1500)]
    assert made == sorted(made)
    assert {len(each) for each in made} == {36}
