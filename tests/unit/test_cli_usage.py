"""What the command line does before it needs a broker."""

import sys

import pytest
from click.testing import CliRunner

from broker_sched.cli.main import main


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["submit"], "either a TASK or --file"),
        (["submit", "a", "{'b': 1}"], "starts like JSON"),
        (["submit", "a", "-k", "b"], "NAME=VALUE"),
        (["submit", "a", "-p", "urgent"], "priority must be"),
        (["jobs", "list", "--since", "2027-01-01"], "ambiguous"),
        (["jobs", "list", "--since", "soon"], "give an age"),
        (["worker", "a:app", "--queue", "a b"], "queue name"),
        (["schedules", "create", "s", "--file", "-", "--queue", "mail"], "belong to a TASK"),
    ],
)
def test_bad_usage(args, cause):
    done = CliRunner().invoke(main, args)
    assert (done.exit_code, cause in done.stderr) == (2, True), done.output


@pytest.mark.parametrize(
    ("source", "app", "cause"),
    [
        ("", "nothing:app", "there is no module 'nothing'"),
        ("import absent", "mine:app", "does not import: ModuleNotFoundError"),
        ("def (", "mine:app", "SyntaxError"),
        ("from broker_sched import App\napp = App()", "mine:ap", "did you mean 'app'"),
        (
            "import socket\nfrom broker_sched import App\napp = App()\n"
            "@app.task\ndef f(s: socket.socket): ...",
            "mine",
            "cannot travel as JSON",
        ),
    ],
)
def test_an_app_that_does_not_load(workspace, source, app, cause):
    (workspace.folder / "mine.py").write_text(source)
    done = workspace.cli("worker", app)
    assert (done.returncode, cause in done.stderr) == (1, True), done.stderr


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        (
            "a.yaml",
            "name: w\nsteps:\n  a: {task: t}\n  a: {task: t}",
            "line 4: found duplicate step",
        ),
        (
            "a.json",
            '{"name": "w", "steps": {"a": {"task": "t"}, "a": {"task": "t"}}}',
            "duplicate step",
        ),
        ("a.yaml", "name: w\nsteps: [", "line 2"),
        ("a.json", '{"name": "w",\n}', "line 2"),
        ("a.yaml", "name: w\nsteps: {a: {task: t, run_at: 2027-01-01 09:00:00}}", "ambiguous"),
        ("a.yaml", "name: !!python/object/apply:os.getcwd []", "constructor"),
        ("a.yaml", "a: &a [*a]", "expand past"),
    ],
)
def test_a_bad_workflow_file(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    done = CliRunner().invoke(main, ["runs", "submit", name])
    assert (done.exit_code, cause in done.stderr) == (2, True), done.output


@pytest.mark.parametrize("option", [["--max-memory", "500"], ["--probes", "localhost"]])
def test_an_ambiguous_option_is_refused(option):
    refused = CliRunner().invoke(main, ["worker", *option])
    assert (refused.exit_code, option[0] in refused.stderr) == (2, True)


@pytest.mark.parametrize("given", [{"http_host": "0.0.0.0"}, {"api_read_token": "x"}])
def test_a_server_does_not_start_unguarded(workspace, given):
    done = workspace.cli("server", http_port=0, **given)
    assert (done.returncode, "BROKER_SCHED_API_TOKEN" in done.stderr) == (1, True)


def test_shell_completion():
    words = {"COMP_WORDS": "broker-sched jobs list --state fa", "COMP_CWORD": "4"}
    env = {"_BROKER_SCHED_COMPLETE": "bash_complete"} | words
    done = CliRunner().invoke(main, prog_name="broker-sched", env=env)
    assert done.stdout == "plain,failed\n"


def test_help_imports_nothing_heavy(workspace):
    done = workspace.run(sys.executable, "-X", "importtime", "-m", "broker_sched", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert ("click" in imported, imported & {"pydantic", "pika", "sqlalchemy"}) == (True, set())
