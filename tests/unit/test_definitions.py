"""An app's defaults, blueprints, and definitions that are run again."""

import importlib
import sys
import textwrap
from types import ModuleType

import pytest

from broker_sched import App, Blueprint, ConfigError, Retry, Workflow, current_job
from broker_sched.testing import run_job


def max_retries():
    return current_job().max_retries


def test_a_task_overrides_the_defaults_of_its_app():
    app = App(queue="mail", priority="high", retry=Retry(max_retries=9), timeout="1m")
    plain = app.task(name="plain")(max_retries)
    own = app.task(name="own", queue="default", priority=4, retry=Retry(), timeout=None)(
        max_retries
    )
    declared = app.declare("declared", executor="shell")
    for task, wanted in ((plain, ("mail", 7, 60)), (declared, ("mail", 7, 60)), (own, (None,) * 3)):
        job = task.prepare()
        assert (job.queue, job.priority, task._definition.timeout) == wanted
    assert [run_job(app, task.prepare()) for task in (plain, own)] == [9, 3]
    with pytest.raises(ConfigError, match="the defaults of the App: priority must be"):
        App(priority="urgent")


def test_a_blueprints_tasks_join_each_app_that_includes_it():
    billing = Blueprint(queue="billing")
    early = billing.task(name="early")(max_retries)
    described = early.options(description="made before any app")
    flow = Workflow("w")
    flow.step("only", described)
    with pytest.raises(ConfigError, match="no app has included"):
        early.submit()

    first = App(include=[billing], queue="other", priority=9)
    late = billing.task(name="late", priority=2)(max_retries)
    jobs = [task.prepare() for task in (early, described, late)]
    assert [(job.queue, job.priority) for job in jobs] == [("billing", 9)] * 2 + [("billing", 2)]
    assert flow.to_dict()["steps"]["only"]["priority"] == 9

    second = App(include=billing, retry=Retry(max_retries=8))
    assert [run_job(app, late.prepare()) for app in (first, second)] == [3, 8]
    assert early._client() is second._client()
    with pytest.raises(ConfigError, match="two tasks are named 'early'"):
        second.task(name="early")(len)


def test_a_blueprint_in_a_module_that_is_included_by_name_is_not_passed_over(monkeypatch):
    module = ModuleType("billing")
    module.tasks = Blueprint()
    monkeypatch.setitem(sys.modules, "billing", module)
    with pytest.raises(ConfigError, match=r"write App\(include=\[tasks\]\)"):
        App(include=["billing"])._registry.load()
    App(include=["billing", module.tasks])._registry.load()


def test_include_may_be_none_or_a_list_that_grows_later():
    modules = []
    apps = App(include=None), App(include=modules)
    modules.append("no_such_module")
    apps[0]._registry.load()
    with pytest.raises(ConfigError, match="no_such_module"):
        apps[1]._registry.load()


CELL = """
    from broker_sched import Limit

    @app.task(limits=[Limit("api", concurrency={0})])
    def answer():
        return {0}

    @app.on_worker_start
    def connect(): ...

    app.schedule("often", answer, every={0})
"""


def run_cell(names, source):
    exec(compile(textwrap.dedent(source), "<cell>", "exec"), names)


def test_a_cell_that_is_run_again_replaces_its_definitions():
    names = {"app": (app := App()), "__name__": "notebook"}
    for value in (1, 1, 2):
        run_cell(names, CELL.format(value))
    assert run_job(app, names["answer"].prepare()) == 2
    assert app._registry.schedules["often"].every == 2
    assert app._registry.start_hooks == [names["connect"]]
    with pytest.raises(ConfigError, match="two tasks are named"):
        run_cell(names, "@app.task(name='notebook.answer')\ndef another(): ...")


def test_cells_replace_a_blueprints_task_and_no_nameless_hook():
    names = {"app": (app := App()), "tasks": Blueprint(), "__name__": "notebook"}
    for value in (1, 2):
        run_cell(
            names, f"@tasks.task\ndef answer(): return {value}\napp.on_worker_start(lambda: 0)"
        )
    assert len(app._registry.start_hooks) == 2
    assert run_job(App(include=[names["tasks"]]), names["answer"].prepare()) == 2


def test_a_module_may_be_reloaded_but_not_define_a_task_twice(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "shared_app", App(), raising=False)
    task = "@sys.shared_app.task\ndef answer(): ...\n"
    (tmp_path / "reloaded.py").write_text(f"import sys\n{task}")
    (tmp_path / "pasted.py").write_text(f"import sys\n{task}{task}")
    module = importlib.reload(importlib.import_module("reloaded"))
    del sys.modules["reloaded"]
    assert sys.shared_app._registry.tasks["reloaded.answer"].function is module.answer.__wrapped__
    with pytest.raises(ConfigError, match="two tasks are named"):
        importlib.import_module("pasted")


def test_a_load_hook_runs_once_and_only_where_the_app_is_loaded():
    app, calls = App(), []
    app.on_load(lambda: calls.append(app.task(name="late")(print)))
    assert calls == []
    for _ in range(2):
        app._registry.load()
    assert (len(calls), list(app._registry.tasks)) == (1, ["late"])

    app.on_load(lambda: 1 / 0)
    with pytest.raises(ConfigError, match=r"the load hook .* raised ZeroDivisionError"):
        app._registry.load()
