"""The hooks that HTTP jobs and tracing are built on, used by plugins that are neither."""

import contextlib
import json

import pytest

from broker_sched import BrokerUnavailable, ConfigError, JobFailed, Workflow
from broker_sched.hooks import hookimpl
from tests.support.lab import until
from tests.support.ports import free_port

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
TRACEPARENT = f"00-{TRACE}-00f067aa0ba902b7-01"

STAMPING = """
import contextlib, contextvars, json, os, time
from broker_sched import App, Retry
from broker_sched.hooks import hookimpl

SEEN = contextvars.ContextVar("seen")

class Stamping:
    @hookimpl
    @contextlib.contextmanager
    def wrap_attempt(self, execution):
        execution.headers["stamp"] += " and wrapped"
        yield
        with open("attempts", "a") as attempts:
            error = execution.error
            print(json.dumps([os.getpid(), error and error.message]), file=attempts)

    @hookimpl
    def wrap_execution(self, execution):
        SEEN.set(execution.headers["stamp"])

    @hookimpl
    def register_tasks(self, registry):
        registry.add(look, name="look", executor="process", retry=Retry(max_retries=0))

def look(seconds: float = 0):
    time.sleep(seconds)
    return [os.getpid(), SEEN.get()]

app = App(plugins=[Stamping()])
"""


class Stamp:
    @hookimpl
    def wrap_publish(self, publish):
        for job in publish.jobs:
            job.headers["stamp"] = f"{job.task} published"


def test_a_header_goes_from_the_submit_to_the_child_of_a_plugins_own_task(lab):
    (lab.folder / "stamping.py").write_text(STAMPING)
    lab.fleet(app="stamping")
    app = lab.app(plugins=[Stamp()])
    child, stamp = app.submit({"task": "look"}).result(30)
    assert stamp == "look published and wrapped"

    with pytest.raises(JobFailed):
        app.submit({"task": "look", "args": [60], "timeout": 0.1}).result(30)
    first, second = map(json.loads, (lab.folder / "attempts").read_text().splitlines())
    assert first[0] == second[0] != child
    assert [first[1], second[1]] == [None, "the job did not finish within 0.1 s"]


def test_a_wrapper_cannot_make_a_failed_submit_look_confirmed(lab):
    class Suppressing:
        @hookimpl
        def wrap_publish(self):
            return contextlib.suppress(Exception)

    app = lab.app(
        plugins=[Suppressing()], url=f"amqp://127.0.0.1:{free_port()}", submit_timeout=0.2
    )
    with pytest.raises(BrokerUnavailable):
        app.submit({"task": "any"})


def test_a_wrapper_that_fails_after_the_confirm_does_not_fail_the_submit(lab, caplog):
    class Failing:
        @hookimpl
        @contextlib.contextmanager
        def wrap_publish(self):
            yield
            raise RuntimeError("too late")

    lab.app(plugins=[Failing()]).submit({"task": "any"})
    assert lab.depth(lab.names.queue("default")) == 1
    assert "plugin 'Failing' failed in wrap_publish" in caplog.text


def test_a_plugin_that_declines_is_not_called(lab):
    class Declining:
        def __init__(self, accepts):
            self.accepts = accepts
            self.calls = []

        @hookimpl
        def activate(self, role):
            self.calls.append(role)
            return self.accepts

        @hookimpl
        def wrap_attempt(self):
            self.calls.append("attempt")

        @hookimpl
        def on_success(self):
            self.calls.append("success")

    on, off = Declining(True), Declining(False)
    app = lab.app(plugins=[on, off])
    task = app.task(name="t")(lambda: None)
    with app.running():
        task.submit().result(30)
    assert sorted(on.calls) == ["attempt", "server", "success", "worker"]
    assert sorted(off.calls) == ["server", "worker"]


def test_a_plugin_gives_ticks_and_runs_their_traces(lab):
    class Tracing:
        def __init__(self):
            self.ended = []

        @hookimpl
        def request_headers(self):
            return {"traceparent": TRACEPARENT.replace(TRACE, "1" * 32)}

        @hookimpl
        def before_tick(self, tick):
            tick.traceparent = TRACEPARENT

        @hookimpl
        def before_run(self, run):
            run.traceparent = TRACEPARENT

        @hookimpl
        def after_run(self, run):
            self.ended.append(run)

    plugin = Tracing()
    app = lab.app(plugins=[plugin])
    task = app.task(name="t")(lambda: None)
    flow = Workflow("flow")
    flow.step("only", task)
    with app.running():
        run = app.submit_run(flow)
        (ended,) = until(lambda: plugin.ended)
        assert lab.ended(f"{run.id}/only")["trace_id"] == TRACE
        lab.client.request("schedules.put", {"name": "s", "every": 3600, "job": {"task": "t"}})
        tick = lab.client.request("schedules.trigger", {"name": "s"})
        assert lab.ended(tick["ids"][0])["trace_id"] == TRACE
    assert (ended.id, ended.state, ended.traceparent) == (run.id, "succeeded", TRACEPARENT)
    assert "1" * 32 in ended.parent


def test_two_plugins_cannot_add_the_same_task(lab):
    class Rival:
        @hookimpl
        def register_tasks(self, registry):
            registry.add(print, name="http.request")

    app = lab.app(plugins=[Rival()])
    with pytest.raises(ConfigError, match=r"adds task 'http\.request', as plugin"), app.running():
        pass


def test_the_built_in_plugins_are_listed_and_can_be_turned_off(lab):
    listed = {each["name"]: each for each in json.loads(lab.cli("plugins", "--json").stdout)}
    assert "register_tasks" in listed["http"]["hooks"]
    assert "wrap_attempt" in listed["tracing"]["hooks"]

    lab.fleet(disabled_plugins="http", unknown_task_timeout=0)
    job = lab.client.submit("http.request", args=["http://127.0.0.1"])
    assert lab.ended(job)["reason"] == "unknown_task"
