import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import broker_sched_shell
import pytest
from broker_sched_shell import Arg, ProgramFailed, command

from broker_sched import App, ConfigError, GiveUp, JobCancelled, JobFailed, Retry
from broker_sched.testing import ExecutorSuite, run_job

FOLDER = Path(__file__).parents[1]
# A grandchild holds the connection, so only a kill of the whole group ends it.
WAIT = """
import os, socket, sys
if os.fork() == 0:
    socket.create_connection(("127.0.0.1", int(sys.argv[1]))).recv(100)
else:
    os.wait()
"""


def python(source, *words, **options):
    return command(sys.executable, "-S", "-c", source, *words, **options)


def app_of(**commands):
    app = App(plugins=[broker_sched_shell], disabled_plugins="shell")
    for name, options in commands.items():
        app.declare(name, executor="shell", executor_options=options, retry=Retry(1, delay=0.1))
    return app


def run(options, *args, **kwargs):
    return run_job(app_of(it=options), {"task": "it", "id": "j1", "args": args, "kwargs": kwargs})


class TestConformance(ExecutorSuite):
    app = app_of(
        echo=command("printf", "%s", Arg("text")),
        fail=command("false"),
        wait=python(WAIT, Arg("port")),
    )

    def echoing(self, text):
        return {"task": "echo", "args": [text]}

    def failing(self):
        return {"task": "fail"}

    def waiting(self, port):
        return {"task": "wait", "args": [port]}


def test_each_argument_is_one_word():
    options = command("printf", "[%s]", Arg("first"), Arg("rest", many=True, allow_dash=True))
    result = run(options, "a; touch b $(c) *", rest=["-d e", 7, ""])
    assert result["stdout"] == "[a; touch b $(c) *][-d e][7][]"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--help"], 'starts with "-"'),
        (["a\0b"], "NUL"),
        ([["a"]], "must be text or a number, not list"),
        ([None], "must be text or a number"),
        ([], "missing a required argument: 'text'"),
        (["a", "b"], "too many"),
        (["x" * 200_000], "did not start"),
    ],
)
def test_arguments_that_cannot_work_spend_no_retry(args, message):
    with pytest.raises(GiveUp, match=message):
        run(command("echo", Arg("text")), *args)


def test_the_exit_code_decides():
    source = "import sys; print('why', file=sys.stderr); sys.exit(int(sys.argv[1]))"
    options = python(source, Arg("code"), ok_codes=[0, 1], give_up_codes=[64])
    assert run(options, 1) == {"exit_code": 1, "stdout": "", "stderr": "why\n", "truncated": False}
    with pytest.raises(ProgramFailed, match="exited with code 2: why"):
        run(options, 2)
    with pytest.raises(GiveUp, match="exited with code 64"):
        run(options, 64)
    with pytest.raises(ProgramFailed, match="killed by signal 9"):
        run(python("import os; os.kill(os.getpid(), 9)"))
    with pytest.raises(ProgramFailed, match="no-such-program did not start"):
        run(command("no-such-program"))


def test_only_the_end_of_the_output_is_kept():
    result = run(command("cat", stdin=Arg("text"), max_output=5), "x" * 500_000 + "tail")
    assert (result["stdout"], result["truncated"]) == ("xtail", True)
    assert run(command("printf", r"\377ok"))["stdout"] == "\ufffdok"


def test_the_program_gets_its_job_and_none_of_the_workers_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("BROKER_SCHED_API_TOKEN", "hunter2")
    lines = run(command("env", env={"MINE": "1"}))["stdout"].splitlines()
    assert {"MINE=1", "BROKER_SCHED_JOB_ID=j1", "BROKER_SCHED_ATTEMPT=1"} <= set(lines)
    assert not [line for line in lines if "hunter2" in line]
    assert run(command("pwd", cwd=tmp_path))["stdout"] == f"{tmp_path.resolve()}\n"


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: command("ls -l"), "each word by itself"),
        (lambda: command(Arg("program")), "fixed program"),
        (lambda: command("ls", 3), "text, a path or an Arg"),
        (lambda: command("ls", Arg("a b")), "like a Python parameter"),
        (lambda: command("ls", ok_codes=0), "list of exit codes"),
    ],
)
def test_a_wrong_declaration_is_refused(declare, message):
    with pytest.raises(ConfigError, match=message):
        declare()


@pytest.fixture
def gate():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        yield listener


def test_on_a_worker_it_is_retried_and_cancelled(sched_start, gate):
    app = sched_start(app_of(fail=command("false"), wait=python(WAIT, Arg("port"))))
    failing = app.submit({"task": "fail"})
    waiting = app.submit({"task": "wait", "args": [gate.getsockname()[1]]})
    with gate.accept()[0] as caller:
        caller.settimeout(30)
        waiting.cancel()
        assert caller.recv(1) == b""
    with pytest.raises(JobCancelled):
        waiting.result(30)
    with pytest.raises(JobFailed, match="exited with code 1"):
        failing.result(30)
    assert len(failing.status().attempts) == 2


def test_the_group_ends_with_a_worker_that_is_killed(gate):
    port = gate.getsockname()[1]
    source = f"from test_shell import *; run(python(WAIT, '{port}'))"
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(FOLDER), str(FOLDER / "tests")])}
    with subprocess.Popen([sys.executable, "-c", source], env=env) as worker:
        caller = gate.accept()[0]
        worker.kill()
    with caller:
        caller.settimeout(30)
        assert caller.recv(1) == b""


def test_the_readmes_command():
    readme, names = (FOLDER / "README.md").read_text(), {"__name__": "readme"}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], names)
    options = dict(names["count"]._definition.executor_options)
    assert run(options, word="b", text="a\nb\nb\n")["stdout"] == "2\n"
