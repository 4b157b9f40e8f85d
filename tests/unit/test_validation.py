"""Mistakes in jobs, tasks, limits, schedules and workflows are named with no broker."""

import json

import pytest

from broker_sched import App, ConfigError, InvalidJob, Limit


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda t: t.submit(), "missing a required argument: 'to'"),
        (lambda t: t.submit(1), "argument 'to'.*got int"),
        (lambda t: t.submit("a", subjct="b"), "did you mean 'subject'"),
        (lambda t: t.submit("a", object()), "cannot be written as JSON"),
        (lambda t: t.submit("x" * 2**20), "over the limit of 1,048,576"),
        (lambda t: t.prepare("a", json.loads("[" * 70 + "]" * 70)), "deeper than 64"),
        (lambda t: t.options(priorty=1), "did you mean 'priority'"),
        (lambda t: t.options(priority=11), "priority"),
        (lambda t: t.options(queue="a b"), "queue name"),
        (lambda t: t.options(delay=5, run_at="2027-01-01T09:00Z"), "not both"),
        (lambda t: t.options(run_at="2027-01-01 09:00"), "ambiguous"),
    ],
)
def test_a_bad_job_is_refused_before_any_connection(call, cause):
    @App().task
    def send(to: str, subject=""): ...

    with pytest.raises(InvalidJob, match=cause):
        call(send)


@pytest.mark.parametrize(
    ("define", "cause"),
    [
        (lambda app: [app.task(name="a")(len), app.task(name="a")(max)], "two tasks are named"),
        (lambda app: app.task(priority="urgent")(len), "priority must be"),
        (lambda app: app.task(retry=3)(len), "Retry"),
        (lambda app: app.task(timout=3)(len), "did you mean 'timeout'"),
        (lambda app: app.task(executor="asyncio")(len), "cannot run a plain"),
        (lambda app: app.task("name"), "name="),
        (lambda app: app.declare("a", executor="thread"), "needs a function"),
        (lambda app: App(namspace="a"), "did you mean 'namespace'"),
        (lambda app: App("amqp://host"), "url="),
        (lambda app: app.task(name="a")(lambda: 1).submit(), "no broker"),
    ],
)
def test_a_bad_definition_names_the_cause(define, cause):
    with pytest.raises(ConfigError, match=cause):
        define(App())


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        (lambda: [Limit("a")], "needs a rate or a concurrency"),
        (lambda: [Limit("a", rate="often")], "like '10/s'"),
        (lambda: [Limit("a", concurrency=0)], "must allow 1 to"),
        (lambda: [Limit("a", concurrency=1, per="custmer")], "did you mean 'customer'"),
        (lambda: [Limit("a", rate="10/s"), Limit("a", rate="10 per Minute")], "differ"),
    ],
)
def test_a_bad_limit(limits, cause):
    with pytest.raises(ConfigError, match=cause):
        App().task(limits=limits())(lambda customer: 1)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "one of cron, every and after_each"),
        ({"cron": "@daily", "every": 5}, "one of cron"),
        ({"cron": "0 0 30 2 *"}, "never fires"),
        ({"every": 5, "timezone": "berlin"}, "did you mean 'Europe/Berlin'"),
        ({"every": "1d", "timezone": "Europe/Berlin"}, "no effect on every"),
        ({"every": "daily"}, "like 500ms"),
        ({"every": 5, "overlap": "wait"}, "allow, skip, queue, replace"),
    ],
)
def test_a_bad_schedule_fails_at_import(fields, cause):
    app = App()
    with pytest.raises(ConfigError, match=cause):
        app.schedule("s", app.task(name="t")(lambda: 1), **fields)


def flow_of(**steps):
    return {"name": "test", "steps": steps}


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ({"a": {"after": ["b"]}, "b": {"args": [{"$result": "a"}]}}, "cycle: a → b → a"),
        ({"a": {"after": ["a"]}}, "cycle: a → a"),
        ({"merge": {}, "b": {"after": ["marge"]}}, "step 'b': .*did you mean 'merge'"),
        ({"a": {"args": [{"$param": "day"}]}}, "no param 'day'"),
        ({"a": {"args": [{"$reslt": "a"}]}}, r"did you mean '\$result'"),
        ({"a": {"aftr": []}}, "did you mean 'after'"),
        ({"a": {"when": "never"}}, "succeeded, failed or always"),
        ({"a": {"max_parallel": 2}}, "need for_each"),
        ({"a": {}, "b": {"timeout": "soon"}}, "timeout is 'soon', but a duration is"),
        ({"a": {"key": "k"}}, "no id or key"),
        ({"a/b": {}}, "none is '/'"),
        ({}, "1 to 100,000 steps"),
        ({str(n): {} for n in range(100_001)}, "1 to 100,000 steps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_workflow_is_refused_before_any_connection(steps, cause):
    with pytest.raises(InvalidJob, match=cause):
        App().submit_run(flow_of(**{name: {"task": "t"} | step for name, step in steps.items()}))


def test_a_misspelt_param_is_refused():
    flow = flow_of(a={"task": "t", "args": [{"$param": "year"}]}) | {"params": {"year": 1}}
    with pytest.raises(InvalidJob, match="no param 'yaer'; did you mean 'year'"):
        App().submit_run(flow, {"yaer": 2})
