import asyncio
import contextlib
import json
import threading

import pytest

from broker_sched import (
    ConfigError,
    GiveUp,
    InvalidJob,
    JobFailed,
    RequestFailed,
    Retry,
    current_job,
)
from broker_sched.hooks import hookimpl
from tests.support.clients import either_client
from tests.support.lab import until

QUICKLY = Retry(max_retries=1, delay=0.1)


class Diary:
    def __init__(self):
        self.entries = []

    def of(self, subject):
        return [hook for hook, seen in self.entries if getattr(seen, "id", None) == subject]

    def last(self, hook):
        return [seen for name, seen in self.entries if name == hook][-1]

    @hookimpl
    def on_start(self, event):
        self.entries.append(("start", event))

    @hookimpl
    def on_success(self, event):
        self.entries.append(("success", event))

    @hookimpl
    def on_failure(self, event):
        self.entries.append(("failure", event))

    @hookimpl
    def on_retry(self, event):
        self.entries.append(("retry", event))

    @hookimpl
    def on_dead_letter(self, event):
        self.entries.append(("dead", event))

    @hookimpl
    def on_cancel(self, event):
        self.entries.append(("cancel", event))

    @hookimpl
    def on_run_finished(self, run):
        self.entries.append(("run", run))

    @hookimpl
    def on_worker_start(self, worker):
        self.entries.append(("worker start", worker))

    @hookimpl
    def on_worker_stop(self):
        self.entries.append(("worker stop", None))


class Saboteur:
    @hookimpl(tryfirst=True)
    def on_start(self):
        raise SystemExit

    @hookimpl(tryfirst=True)
    def on_success(self):
        raise RuntimeError("a bug in a plugin")


def test_observers_see_every_outcome_and_one_that_raises_costs_nothing(lab, caplog):
    diary = Diary()
    app = lab.app(plugins=[diary, Saboteur()])

    @app.task(name="flaky", retry=QUICKLY)
    def flaky(failures):
        if current_job().attempt <= failures:
            raise ValueError("see https://user:hunter2@example.org")
        return "done"

    @app.task
    async def endless():
        await asyncio.Event().wait()

    with app.running():
        good, bad = flaky.options(meta={"tenant": 1}).submit(1), flaky.submit(9)
        assert good.result(30) == "done"
        lab.ended(bad)
        assert (
            "hunter2"
            not in until(lambda: diary.of(bad.id)[5:] and diary.last("dead")).error.message
        )
        running, scheduled = endless.submit(), flaky.options(delay=1000).submit(0)
        until(lambda: diary.of(running.id))
        running.cancel(), scheduled.cancel()
        lost = flaky.options(queue="nowhere").submit(0)
        lab.ended(lost)
        run = app.submit_run({"name": "w", "steps": {"a": {"task": "flaky", "args": [9]}}})
        until(lambda: diary.of(run.id))

    assert diary.of(good.id) == ["start", "failure", "retry", "start", "success"]
    assert diary.of(bad.id) == ["start", "failure", "retry", "start", "failure", "dead"]
    assert diary.of(running.id) == ["start", "cancel"]
    assert diary.of(scheduled.id) == ["cancel"]
    assert diary.of(lost.id) == ["failure", "dead"]
    success, ended = diary.last("success"), diary.last("run")
    assert (success.result, success.meta, success.attempt) == ("done", {"tenant": 1}, 2)
    assert (ended.state, ended.steps[0].error.type) == ("failed", "ValueError")
    assert (diary.entries[0][0], diary.entries[-1][0]) == ("worker start", "worker stop")
    assert "plugin 'Saboteur' failed in on_success" in caplog.text


def test_an_observer_that_hangs_holds_up_no_job(lab):
    let_go = threading.Event()

    class Hanging:
        @hookimpl
        def on_success(self):
            let_go.wait()

    app = lab.app(plugins=[Hanging()])
    double = app.task(name="double")(lambda n: 2 * n)
    with app.running():
        try:
            assert [j.result(30) for j in double.submit_many([(1,), (2,), (3,)])] == [2, 4, 6]
        finally:
            let_go.set()


WRAPPING = """
import contextlib, contextvars, os
from broker_sched import App, Retry
from broker_sched.hooks import hookimpl

INSIDE = contextvars.ContextVar("inside")

class Wrapping:
    @hookimpl
    @contextlib.contextmanager
    def wrap_execution(self, execution):
        INSIDE.set([os.getpid(), execution.job.id])
        try:
            yield
        except KeyError as error:
            raise LookupError("translated") from error

app = App(plugins=[Wrapping()])

def look(fail=False):
    return {}["x"] if fail else [INSIDE.get(), os.getpid()]

async def look_async(fail=False):
    return look(fail)

for name, function in {"thread": look, "asyncio": look_async, "process": look}.items():
    app.task(name=name, executor=name, retry=Retry(max_retries=0))(function)
"""


def test_a_wrapper_runs_where_the_function_does(lab):
    (lab.folder / "wrapping.py").write_text(WRAPPING)
    lab.fleet(app="wrapping")
    for executor in ("thread", "asyncio", "process"):
        job = lab.client.submit(executor)
        inside, pid = job.result(30)
        assert inside == [pid, job.id]
        with pytest.raises(JobFailed, match="LookupError: translated"):
            lab.client.submit(executor, args=[True]).result(30)


def test_giving_up_spends_no_retry(lab):
    app = lab.app()

    @app.task
    def hopeless():
        raise GiveUp("the order is gone")

    with app.running():
        status = lab.ended(hopeless.submit())
    assert (status["reason"], status["attempt"]) == ("not_retryable", 1)


GATE = """
from broker_sched import InvalidJob
from broker_sched.hooks import hookimpl

@hookimpl
def before_submit(submission):
    job = submission.job
    if job.args == ["refuse"]:
        raise InvalidJob("not today")
    if job.args == ["spoil"]:
        job.priority = 11
    elif not submission.has_own_priority:
        job.priority = "critical"
    job.meta = {"queues": [q["name"] for q in submission.request("queues.list")["queues"]]}
"""


def install(folder, name, source):
    """As pip would, into a folder that is on the path."""
    (folder / f"{name}.py").write_text(source)
    (info := folder / f"{name}-1.2.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text(f"[broker_sched]\n{name} = {name}\n")


@pytest.fixture
def gated(lab, monkeypatch):
    from broker_sched.hooks import loading

    install(lab.folder, "gate", GATE)
    monkeypatch.syspath_prepend(lab.folder)
    loading._installed.cache_clear()
    lab.callback(loading._installed.cache_clear)
    lab.server()
    return lab


@either_client
def test_a_plugin_changes_or_refuses_a_job_before_it_is_submitted(gated, make):
    client = make(gated)
    changed, own = client.submit("a").status(), client.submit("a", priority=2).status()
    assert (changed.priority, changed.job["meta"], own.priority) == (10, {"queues": ["default"]}, 2)
    with pytest.raises(InvalidJob, match="item 1: plugin 'gate' refused the job: not today"):
        client.submit_many([{"task": "a"}, {"task": "a", "args": ["refuse"]}])
    with pytest.raises(InvalidJob, match=r"after plugin 'gate'.*priority must be"):
        client.submit("a", args=["spoil"])

    through_control = client.request("jobs.submit", {"task": "a"})
    assert client.job(through_control["id"]).status().priority == 10
    with pytest.raises(RequestFailed, match="not today"):
        client.request("jobs.submit", {"task": "a", "args": ["refuse"]})
    assert client.stats().total == 3
    assert make(gated, disabled_plugins="Gate").submit("a").status().priority == 4


def test_a_tasks_default_priority_is_not_the_callers_own(gated):
    task = gated.app().task(name="t", priority="low")(lambda: None)
    assert task.submit().status().priority == 10
    assert task.options(priority="low").submit().status().priority == 1
    assert asyncio.run(task.submit_async()).id


def test_broken_plugins_are_named_and_can_be_turned_off(lab):
    head = "from broker_sched.hooks import hookimpl\n@hookimpl\n"
    install(lab.folder, "absent", "import no_such_module")
    install(lab.folder, "misspelt", head + "def on_sucess(event): ...")
    install(lab.folder, "misfit", head + "def on_success(job): ...")
    install(lab.folder, "awaited", head + "async def on_success(event): ...")
    install(lab.folder, "rival", head + "def executors(): return {'thread': object}")
    install(lab.folder, "unmarked", "def on_success(event): ...")
    install(lab.folder, "sound", head + "def executors(): return {'mine': object}")
    done = lab.cli("plugins", "--json")
    found = {plugin["name"]: plugin for plugin in json.loads(done.stdout)}
    assert done.returncode == 1
    assert "does not import: ModuleNotFoundError" in found["absent"]["problem"]
    assert "'on_sucess'; did you mean 'on_success'?" in found["misspelt"]["problem"]
    assert "'job'" in found["misfit"]["problem"]
    assert "`async def on_success`" in found["awaited"]["problem"]
    assert "executor 'thread', as plugin 'functions' does" in found["rival"]["problem"]
    assert "on_success without @hookimpl" in found["unmarked"]["problem"]
    assert found["sound"] | {"version": "1.2", "executors": ["mine"]} == found["sound"]

    refused = lab.cli("submit", "a")
    assert "plugin 'absent' does not import" in refused.stderr
    assert "BROKER_SCHED_DISABLED_PLUGINS=absent" in refused.stderr
    done = lab.cli(
        "plugins", disabled_plugins="absent, misspelt,misfit awaited,RIVAL,unmarked,http,htp"
    )
    assert (done.returncode, done.stdout.count("disabled")) == (0, 7)
    assert "'htp'; did you mean 'http'?" in done.stderr


def test_an_executor_that_lacks_a_method_is_named(lab):
    class Half:
        @hookimpl
        def executors(self):
            return {"half": contextlib.nullcontext}

    app = lab.app(plugins=[Half()])
    app.declare("t", executor="half")
    with pytest.raises(ConfigError, match=r"'half' cannot be used.*async def start"), app.running():
        pass
