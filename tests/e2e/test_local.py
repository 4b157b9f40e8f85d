"""The scheduler on a developer's machine: `demo`, `dev`, and `app.running()` in a script."""

import signal
import sys
import textwrap

import psutil
import pytest

from tests.support.lab import is_gone, until

PRIVATE = {"url": None, "namespace": None, "database_url": None}


def family_once(process, condition):
    """Every process that it started, up to the moment when the condition holds."""
    seen = set()
    until(lambda: seen.update(process.descendants()) or condition(seen), 120)
    return seen


def test_the_demo_shows_its_five_things_and_leaves_no_process(lab):
    demo = lab.start("demo", **PRIVATE)
    family = family_once(demo, lambda _: "are starting" in demo.output)
    assert demo.popen.wait(120) == 0
    output = " ".join(demo.output.split())
    assert "password reset, shipping notice, receipt, newsletter" in output
    assert "succeeded at attempt 3" in output
    assert "failed after 2 attempts" in output
    assert "nine jobs in 5 levels succeeded" in output
    assert "approved by sales; times charged: 1." in output
    until(lambda: all(map(is_gone, family)))


@pytest.mark.parametrize("moment", ["booting", "running"])
def test_the_demo_leaves_no_process_after_ctrl_c(lab, moment):
    demo = lab.start("demo", **PRIVATE)
    family = family_once(
        demo, lambda seen: len(seen) > 4 if moment == "booting" else "are starting" in demo.output
    )
    assert demo.stop(signal.SIGINT) == 130
    assert "Traceback" not in demo.output
    until(lambda: all(map(is_gone, family)))


TASKS = """
    from broker_sched import App
    app = App()

    @app.task
    def version():
        return {}
"""


def test_dev_with_no_app_runs_http_jobs_and_starts_a_dead_broker_again(lab):
    dev = lab.start("dev", **PRIVATE).says("1 tasks, 8 slots")
    family = map(psutil.Process, dev.descendants())
    (node,) = [process for process in family if process.name().startswith("beam")]
    node.kill()
    dev.says("has died; starting it again").says("connected again", times=2, seconds=120)
    done = lab.cli("submit", "http.request", "ftp://localhost", "--wait", **PRIVATE)
    assert "the url is not like" in done.stderr


def test_dev_is_found_reloads_and_keeps_its_data(lab):
    def write(value):
        (lab.folder / "tasks.py").write_text(textwrap.dedent(TASKS.format(value)))

    write(1)
    dev = lab.start("dev", "tasks:app", **PRIVATE).says("tasks, 8 slots")
    assert lab.cli("submit", "tasks.version", "--id", "first", "--wait", **PRIVATE).stdout == "1\n"
    assert "already running" in lab.cli("dev", **PRIVATE).stderr
    write("(")
    dev.says("try again when the code changes")
    write(2)
    dev.says("tasks, 8 slots", times=2)
    script = "import tasks; print(tasks.version.submit().result(30))"
    assert lab.run(sys.executable, "-c", script, **PRIVATE).stdout == "2\n"
    write(")")
    dev.says("try again when the code changes", times=2)
    lab.cli("submit", "tasks.version", "--id", "queued", **PRIVATE)
    family = dev.descendants()
    assert dev.stop(signal.SIGINT) == 0
    until(lambda: all(map(is_gone, family)))
    assert "no broker" in lab.cli("jobs", "list", **PRIVATE).stderr

    write(3)
    dev = lab.start("dev", "tasks:app", **PRIVATE).says("tasks, 8 slots")
    script = "import tasks; print([tasks.app.job(i).result(30) for i in ('first', 'queued')])"
    assert lab.run(sys.executable, "-c", script, **PRIVATE).stdout == "[1, 3]\n"
    family = dev.descendants()
    dev.stop(signal.SIGKILL)
    until(lambda: all(map(is_gone, family)), 60)


SCRIPT = """
    import os
    from broker_sched import App, Retry

    app = App()

    @app.task(timeout=30, retry=Retry(0))
    def pid() -> int:
        return os.getpid()

    if {guard}:
        with app.running():
            print(pid.name, pid.submit().result(60) != os.getpid())
"""


def test_a_script_runs_its_tasks_in_child_processes(lab):
    script = lab.folder / "script.py"
    script.write_text(textwrap.dedent(SCRIPT.format(guard="__name__ == '__main__'")))
    assert lab.run(sys.executable, script).stdout == "script.pid True\n"
    script.write_text(textwrap.dedent(SCRIPT.format(guard="True")))
    assert "put it under `if __name__" in lab.run(sys.executable, script).stderr
