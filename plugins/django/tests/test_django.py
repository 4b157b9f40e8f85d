"""Django is set up once in a process, so each test runs `project` or the example in others."""

import contextlib
import functools
import json
import os
import runpy
import shutil
import signal
import sys
from pathlib import Path
from urllib.parse import urlsplit

import django
import psutil
import psycopg
import pytest

from broker_sched import Client, JobCancelled
from broker_sched.local.scratch import remove_namespace
from broker_sched.transactional.table import STATEMENTS
from tests.support.lab import QUEUE_TYPE, ROOT, Process, until
from tests.support.pages import blocks
from tests.support.postgres import Postgres

PLUGIN = Path(__file__).parents[1]
PROJECT = PLUGIN / "tests/project"
SUITES = PROJECT / "suites"
HAS_TASKS_API = django.VERSION >= (6, 0)


class Site(contextlib.ExitStack):
    """Runs Python in a test's folder, with the plugin on its path."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("BROKER_SCHED_")}
        self.env |= {"PYTHONPATH": str(PLUGIN), "BROKER_SCHED_QUEUE_TYPE": QUEUE_TYPE}

    def start(self, *args, **variables):
        log = self.folder / f"{len(list(self.folder.glob('*.log')))}.log"
        process = Process.spawn([sys.executable, *args], self.folder, self.env | variables, log)
        self.callback(process.close)
        return process

    def run(self, *args, **variables):
        return output_of(self.start(*args, **variables))


def output_of(process):
    assert process.popen.wait(150) == 0, process.output
    return process.output


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def site(tmp_path, sched_settings):
    with Site(tmp_path) as site:
        yield site


@pytest.fixture
def shop(site, postgres, sched_settings):
    """`project`, on PostgreSQL. Only Django's settings name its broker."""
    site.database_url = postgres.new_database()
    url = urlsplit(site.database_url)
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": url.path[1:],
        "USER": url.username,
        "PASSWORD": url.password,
        "HOST": url.hostname,
        "PORT": url.port,
    }
    broker = {name.upper(): value for name, value in sched_settings.items()}
    (config := site.folder / "shop.json").write_text(
        json.dumps({"database": database, "broker": broker})
    )
    site.env["SHOP_CONFIG"] = str(config)
    return site


def start_pytest(site, file, url, *, project=PROJECT, settings="shop_settings"):
    (site.folder / "pytest.ini").write_text(
        f"[pytest]\npythonpath = {project}\nfilterwarnings = error\n"
    )
    plugins = [
        "pytest_django.plugin",
        "broker_sched.testing.fixtures",
        "broker_sched_django.fixtures",
    ]
    return site.start(
        *["-m", "pytest", "-c", "pytest.ini", "--ds", settings, file],
        *[f"-p{plugin}" for plugin in plugins],
        BROKER_SCHED_URL=url,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )


@pytest.mark.parametrize(
    "suite",
    [
        "native.py",
        pytest.param(
            "tasks_api.py",
            marks=pytest.mark.skipif(not HAS_TASKS_API, reason="django.tasks needs Django 6.0"),
        ),
    ],
)
def test_under_pytest_django(shop, sched_url, suite):
    output = output_of(start_pytest(shop, SUITES / suite, sched_url))
    assert " passed in " in output.splitlines()[-1]
    with psycopg.connect(shop.database_url) as real:
        assert real.execute("SELECT * FROM pg_tables WHERE schemaname = 'public'").fetchall() == []
    assert list(shop.folder.glob("other.db")) == []


def test_manage_py_runs_the_worker_the_server_and_the_relay(shop, sched_settings):
    def manage(*args):
        return shop.start(PROJECT / "manage.py", *args, "--settings", "shop_settings")

    def result(task, *args):
        return client.submit(f"shop.tasks.{task}", args=args).result(60)

    def column(query, *params):
        return [value for (value,) in database.execute(query, params)]

    def reused_session(task):
        first = result(task, "default")
        return first == result(task, "default") and first

    def is_open(session):
        return bool(column("SELECT 1 FROM pg_stat_activity WHERE pid = %s", session))

    shop.callback(remove_namespace, sched_settings["url"], sched_settings["namespace"], ["mail"])
    server = manage("broker_sched", "server")
    worker = manage("broker_sched", "worker", "-c", "1")
    output_of(manage("migrate", "--run-syncdb"))
    relay = manage("broker_sched", "outbox", "relay")
    careless = start_pytest(shop, SUITES / "careless.py", sched_settings["url"])
    client = shop.enter_context(Client(**sched_settings, queue_type=QUEUE_TYPE))
    database = shop.enter_context(psycopg.connect(shop.database_url, autocommit=True))
    server.says("SHOP [-] server is ready")
    worker.says("is ready")

    # On a thread, on the loop and in a child, a connection lasts for its CONN_MAX_AGE.
    for task in ("session", "session_async", "session_in_child"):
        brief = result(task, "brief")
        until(lambda brief=brief: not is_open(brief))
        lasting = until(functools.partial(reused_session, task))
        column("SELECT pg_terminate_backend(%s, 30000)", lasting)
        assert result(task, "default") != lasting

    pooled = result("session_in_pool", "brief")
    until(lambda: not is_open(pooled))

    waiting = client.submit("shop.tasks.wait_for_cancel")
    (session,) = until(lambda: column("SELECT text::int FROM shop_note"))
    assert is_open(session)
    waiting.cancel()
    with pytest.raises(JobCancelled):
        waiting.result(60)
    until(lambda: not is_open(session))

    result("leave_open")
    assert result("second_try") == 0

    (tick,) = client.request("schedules.trigger", {"name": "nightly"})["ids"]
    client.job(tick).result(60)
    worker.says("SHOP [shop.tasks.write] writing tick")

    row = json.dumps({"task": "shop.tasks.write", "args": ["relayed"]})
    database.execute("INSERT INTO broker_sched_outbox (job) VALUES (%s)", [row])
    until(lambda: column("SELECT 1 FROM shop_note WHERE text = 'relayed'"))

    if HAS_TASKS_API:
        assert client.submit("shop.api.echo", queue="mail").result(60) == [[], {}]
        assert client.submit("shop.api.elsewhere").result(60) == "ran"

    assert "1 passed" in output_of(careless)
    assert column("SELECT 1 FROM shop_note WHERE text = 'test'") == []

    secrets = ["hunter2", f":{urlsplit(sched_settings['url']).password}@"]
    for process in (relay, worker, server):
        pids = [process.popen.pid, *process.descendants()]
        shown = f"{[psutil.Process(pid).cmdline() for pid in pids]} {process.output}"
        assert [secret for secret in secrets if secret in shown] == []
        process.popen.send_signal(signal.SIGTERM)
    for process in (relay, worker, server):
        output_of(process)


IS_A_TEST = """
import django
from django.conf import settings
from django.core import mail
from django.test.utils import setup_test_environment
from broker_sched_django import under_test

settings.configure(EMAIL_BACKEND="django.core.mail.backends.locmem.EmailBackend")
django.setup()
mail.send_mail("subject", "text", "shop@example.org", ["buyer@example.org"])
print(under_test.is_active())
setup_test_environment()
print(under_test.is_active())
"""


def test_a_mail_that_stays_in_memory_does_not_make_a_worker_a_test(tmp_path):
    with Site(tmp_path) as site:
        assert site.run("-W", "ignore", "-c", IS_A_TEST).split() == ["False", "True"]


def test_the_migration_makes_the_table_that_the_relay_reads():
    migration = runpy.run_path(str(PLUGIN / "broker_sched_django/migrations/0001_outbox.py"))
    assert migration["CREATE"] == STATEMENTS


def test_the_example_runs_as_the_manual_says(site, sched_settings):
    shutil.copytree(ROOT / "workers/django_site", site.folder, dirs_exist_ok=True)
    site.env |= {f"BROKER_SCHED_{name.upper()}": value for name, value in sched_settings.items()}
    dev = site.start("manage.py", "broker_sched", "dev")
    site.run("manage.py", "migrate")
    site.start("manage.py", "broker_sched", "outbox", "relay")
    dev.says("server is ready")
    assert [site.run("manage.py", "buy")] == blocks("docs/django.md", "text")
    with Client(**sched_settings, queue_type=QUEUE_TYPE) as client:
        assert len(client.request("jobs.list")["jobs"]) == 1


def test_the_manuals_settings_and_tests_on_sqlite(site, sched_url):
    shutil.copytree(ROOT / "workers/django_site", site.folder, dirs_exist_ok=True)
    _, _, broker, _, backend, *_, tests = blocks("docs/django.md")
    with (site.folder / "settings.py").open("a") as settings:
        print(
            broker,
            backend,
            'DATABASES["default"]["TEST"] = {"NAME": "test.db"}',
            sep="\n",
            file=settings,
        )
    (site.folder / "test_store.py").write_text(tests)
    run = start_pytest(site, "test_store.py", sched_url, project=site.folder, settings="settings")
    assert "2 passed" in output_of(run)
    assert not (site.folder / "store.db").exists()
