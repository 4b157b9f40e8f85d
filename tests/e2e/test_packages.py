"""Our packages and the tutorial's, as a user installs them."""

import json
import subprocess
import sys

import httpx
import pytest

from tests.support.lab import ROOT, missing, until
from tests.support.pages import blocks

PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))
CELERY_APP = """
import os
from broker_sched_celery import adopt
from celery import Celery

celery = Celery("shop", broker=os.environ["BROKER_SCHED_URL"], backend="rpc://")
celery.conf.task_default_queue = os.environ["BROKER_SCHED_NAMESPACE"]
celery.conf.worker_enable_remote_control = False
app = adopt(celery)

@celery.task(name="shop.add")
def add(a, b):
    return a + b

if __name__ == "__main__":
    with app.running():
        print(add.delay(2, 3).get(timeout=60))
"""
DJANGO_SETTINGS = """
INSTALLED_APPS = ["broker_sched_django"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}}
"""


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

    (lab.folder / "shop.py").write_text(CELERY_APP)
    assert "task shop.add" in run("clean/bin/broker-sched-celery", "check", "shop")
    assert run("shop.py") == "5\n"
    (lab.folder / "site_settings.py").write_text(DJANGO_SETTINGS)
    migrated = run("-m", "django", "migrate", "--settings", "site_settings")
    assert "Applying broker_sched_django.0001" in migrated

    server = lab.server(python=python, http_port=0)
    assert httpx.get(f"{server.http_url}/static/style.css").is_success
    assert "double" in until(
        lambda: httpx.get(f"{server.http_url}/jobs").text.partition("<tbody>")[2]
    )
    decisions = json.loads(run("clean/bin/broker-sched-triage", "--json"))
    assert ("double", "rules") in [(each["task"], each["source"]) for each in decisions]
