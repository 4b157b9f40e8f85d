"""Runs under pytest-django, on PostgreSQL."""

import io
import json
import os
from importlib import import_module

import pytest
import sqlalchemy
from asgiref.sync import async_to_sync
from broker_sched_django import app, conf, discovery, outbox
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError, call_command
from django.db import ProgrammingError, connection, connections, transaction
from shop import extras, tasks
from shop.models import Note

from broker_sched import ConfigError, JobFailed
from broker_sched.testing import run_job, run_job_async

ALL = {"transaction": True, "databases": "__all__"}


def rows(using="default"):
    with connections[using].cursor() as cursor:
        cursor.execute("SELECT count(*) FROM broker_sched_outbox")
        return cursor.fetchone()[0]


def manage(*args, **options):
    call_command(*args, stdout=(output := io.StringIO()), **options)
    return output.getvalue()


class NoOutbox:
    def allow_migrate(self, db, app_label, **hints):
        return db != "other"


@pytest.mark.django_db
def test_a_job_runs_inside_the_tests_transaction():
    run_job(app, tasks.write.prepare("a"))
    async_to_sync(run_job_async)(app, tasks.meet.prepare(1))
    assert sorted(Note.objects.values_list("text", flat=True)) == ["a", "here"]


def test_a_test_without_a_database_captures_and_runs_jobs(sched_capture):
    extras.report.submit()
    job = sched_capture.assert_submitted(extras.report, description="stamped")
    assert run_job(app, job) == "reported"


@pytest.mark.django_db(databases=["default", "other"])
@pytest.mark.parametrize("using", ["default", "other"])
def test_the_outbox_follows_the_transaction(using):
    with transaction.atomic(using):
        app.submit_in(connections[using], tasks.write.prepare("kept"))
        with transaction.atomic(using):
            app.submit_in(connections[using], tasks.write.prepare("undone"))
            transaction.set_rollback(True, using)
    assert rows(using) == 1


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("turn", [1, 2])
def test_the_outbox_is_emptied_between_tests(turn):
    app.submit_in(connection, tasks.write.prepare("a"))
    assert json.loads(manage("broker_sched", "outbox", "status", "--json"))["waiting"] == 1
    assert "BROKER_SCHED_OUTBOX_URL" not in os.environ


@pytest.mark.django_db(**ALL)
def test_with_a_worker_a_server_and_relays(sched_start, sched_relay):
    sched_relay()
    sched_relay("other")
    sched_start(app)
    Note.objects.create(text="from the test")
    seen = tasks.in_child.submit().result(60)
    assert seen["pid"] != os.getpid()
    assert (seen["notes"], seen["keeps_mail"], seen["debug"]) == (["from the test"], True, False)
    assert Note.objects.get(id=app.job(seen["submitted"]).result(60)).text == "from the child"
    with pytest.raises(JobFailed, match="no test database 'memory' to share"):
        tasks.in_child.submit("memory").result(60)
    assert tasks.fulfil.submit().result(60) == 2
    assert tasks.fulfil_async.submit().result(60) == 1
    assert [job.result(60) for job in tasks.meet.submit_many([(3,)] * 3)] == [None] * 3
    for using in ("default", "other"):
        with transaction.atomic(using):
            job = app.submit_in(connections[using], tasks.write.prepare("relayed", using))
        assert Note.objects.using(using).get(id=job.result(60)).text == "relayed"
    assert job.id in manage("broker_sched", "jobs", "list", "--json")
    with pytest.raises(ConfigError, match="'memory', which is in memory"):
        sched_relay("memory")


@pytest.mark.django_db(**ALL)
@pytest.mark.parametrize("using", ["default", "other"])
def test_the_migration_makes_the_documented_table_and_can_be_undone(using):
    made = import_module("broker_sched_django.migrations.0001_outbox").CREATE
    documented = manage("broker_sched", "outbox", "create", "--sql", database=using)
    assert "".join(f"{each};\n" for each in made[connections[using].vendor]) == documented
    assert documented in manage("sqlmigrate", "broker_sched_django", "0001", database=using)
    manage("migrate", "broker_sched_django", "zero", database=using)
    assert "broker_sched_outbox" not in connections[using].introspection.table_names()
    if using == "default":
        with pytest.raises(ProgrammingError, match=r"`manage\.py migrate` makes it"):
            app.submit_in(connection, tasks.write.prepare("a"))
    manage("broker_sched", "outbox", "create", database=using)
    manage("migrate", "broker_sched_django", database=using)
    assert rows(using) == 0


@pytest.mark.django_db(**ALL)
def test_a_test_database_without_migrations_gets_the_table(settings):
    with connection.cursor() as cursor:
        cursor.execute("DROP TABLE broker_sched_outbox")
    settings.MIGRATION_MODULES = {"broker_sched_django": None}
    manage("migrate", run_syncdb=True)
    assert rows() == 0


@pytest.mark.django_db(**ALL)
def test_a_router_keeps_the_table_out(settings):
    manage("migrate", "broker_sched_django", "zero", database="other")
    settings.DATABASE_ROUTERS = [NoOutbox()]
    manage("migrate", "broker_sched_django", database="other")
    assert "broker_sched_outbox" not in connections["other"].introspection.table_names()
    with pytest.raises(CommandError, match="a router keeps the migration"):
        manage("broker_sched", "outbox", "status", database="other")
    with pytest.raises(CommandError, match="no database 'nope'; DATABASES has 'default'"):
        manage("broker_sched", "outbox", "status", database="nope")


def test_the_relay_gets_the_connection_that_django_has(monkeypatch):
    options = {"sslmode": "require", "assume_role": "a b", "pool": False, "prepare_threshold": 3}
    odd = {
        "HOST": "/run/pg",
        "PORT": 6,
        "NAME": "a@b/c",
        "PASSWORD": "p@:/ &%?",
        "OPTIONS": options,
    }
    for key, value in odd.items():
        monkeypatch.setitem(connection.settings_dict, key, value)
    url = sqlalchemy.make_url(outbox.variables("default")["BROKER_SCHED_OUTBOX_URL"])
    assert url.query == {
        "host": "/run/pg",
        "port": "6",
        "dbname": "a@b/c",
        "user": "test",
        "password": "p@:/ &%?",
        "sslmode": "require",
        "client_encoding": "UTF8",
        "options": r"-c role=a\ b",
    }


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("amqp://a:hunter2@localhost", "is a dict"),
        ({"url": "amqp://a:hunter2@localhost"}, "write 'URL'"),
        ({"URL": "http://a:hunter2@localhost"}, 'BROKER_SCHED["URL"]: '),
        ({"NAMESPCE": "a"}, "unknown key 'NAMESPCE'; did you mean 'NAMESPACE'?"),
        ({"INCLUDES": []}, "did you mean 'INCLUDE'?"),
        ({"INCLUDE": "shop.extras"}, "is a list of strings"),
        ({"NAME": 1}, "is a string"),
        ({"RETENTION": -1}, 'BROKER_SCHED["RETENTION"]: '),
    ],
)
def test_the_system_check_names_a_bad_setting(settings, given, message):
    settings.BROKER_SCHED = given
    (found,) = checks.run_checks(tags=["broker_sched"])
    assert (found.id, message in found.msg) == ("broker_sched.E001", True), found.msg
    assert "hunter2" not in str(found)
    with pytest.raises(CommandError) as error:
        manage("broker_sched", "jobs", "list")
    assert str(error.value) == found.msg


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"PLUGINS": ["shop.extras.Gone"]}, "cannot import 'shop.extras.Gone'"),
        ({"INCLUDE": ["shop.extras:Stamp"]}, "is no Blueprint"),
        ({"APP_FACTORY": "builtins.dict"}, "a function that returns an App"),
        ({"RETRY": 3}, r"retry must be like Retry\(max_retries=3\)"),
        ({"QUEUES": ["a b"]}, "a queue name is"),
    ],
)
def test_a_bad_setting_stops_the_app(settings, given, message):
    settings.BROKER_SCHED = given
    with pytest.raises(ImproperlyConfigured, match=message):
        conf.make_app()


def test_a_factory_makes_the_app(settings):
    settings.BROKER_SCHED = {"APP_FACTORY": "shop.extras.make_app"}
    assert conf.make_app().name == "django by a factory"


def test_a_setting_outside_the_dict_gets_a_warning(settings):
    assert checks.run_checks() == []
    settings.BROKER_SCHED_RETENTION = 5
    assert [each.id for each in checks.run_checks()] == ["broker_sched.W001"]


def test_a_tasks_module_that_does_not_import_is_named(settings):
    settings.BROKER_SCHED = {}
    with pytest.raises(ConfigError, match=r"(?s)'legacy.tasks' does not import.*EXCLUDE"):
        discovery.import_modules()


def test_a_commands_failure_is_passed_on():
    with pytest.raises(CommandError) as error:
        manage("broker_sched", "wroker", stderr=(stderr := io.StringIO()))
    assert (error.value.returncode, "wroker" in stderr.getvalue()) == (2, True)
    assert "outbox" in manage("broker_sched")
