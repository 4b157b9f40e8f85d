"""Our packages and the tutorial's, as a user installs them."""

import json
import subprocess
import sys

import httpx
import pytest

from tests.support.lab import ROOT, missing, until
from tests.support.pages import blocks

PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))


@pytest.mark.timeout(600)
def test_the_wheel_with_the_tutorial_and_our_plugins_in_a_clean_environment(lab):
    page = "docs/writing-a-plugin.md"
    names = ["pyproject.toml", "broker_sched_sql.py", "reports.py", "test_sql.py"]
    (package := lab.folder / "package").mkdir()
    for name, text in zip(names, blocks(page, "toml") + blocks(page), strict=True):
        (package if name in names[:2] else lab.folder).joinpath(name).write_text(text)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "clean"], check=True)
    python = lab.folder / "clean/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", "-c"]
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT]
    subprocess.run(build, check=True, capture_output=True)  # The sdist, and the wheel from that.
    packages = [*lab.folder.glob("dist/*.whl"), *PLUGINS, package, "pytest"]
    done = subprocess.run([*pip, ROOT / "constraints.txt", *packages], capture_output=True)
    if b"No matching distribution" in done.stderr:
        missing(f"no package index answers: {done.stderr.decode()[-300:]}")
    assert done.returncode == 0, done.stderr.decode()

    def run(*args):
        done = lab.run(python, "-E", *args)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    listed = {p["name"]: p for p in json.loads(run("-m", "broker_sched", "plugins", "--json"))}
    assert (listed["sql"]["version"], listed["sql"]["executors"]) == ("1.0", ["sql"])
    assert listed["shell"]["executors"] == ["shell"]
    assert "on_dead_letter" in listed["webhook"]["hooks"]
    assert run("reports.py") == "[[42]]\n"
    assert "5 passed, 3 skipped" in run("-m", "pytest", "test_sql.py")
    assert "nine jobs in 5 levels succeeded" in run("clean/bin/broker-sched", "demo")

    server = lab.server(python=python, http_port=0)
    assert httpx.get(f"{server.http_url}/static/style.css").is_success
    assert "double" in until(
        lambda: httpx.get(f"{server.http_url}/jobs").text.partition("<tbody>")[2]
    )
    (decision,) = json.loads(run("clean/bin/broker-sched-triage", "--json"))
    assert (decision["task"], decision["source"]) == ("double", "rules")
