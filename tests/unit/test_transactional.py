"""Mistakes in submitting inside a transaction, and the test kit's view of it."""

import asyncio
import contextlib
import sqlite3

import pytest
import sqlalchemy as sa
from click.testing import CliRunner
from sqlalchemy.ext.asyncio import AsyncSession

from broker_sched import App, ConfigError, InvalidJob
from broker_sched.cli.main import main
from broker_sched.testing import Capture

JOB = {"task": "send", "args": [1]}


def test_what_is_no_transaction_is_refused():
    with pytest.raises(ConfigError, match=r"session or connection of your transaction.*not Engine"):
        App().submit_in(sa.create_engine("sqlite://"), JOB)
    with pytest.raises(ConfigError, match=r"use `app\.submit_in"):
        asyncio.run(App().submit_in_async(object(), JOB))


def test_an_async_session_that_wraps_its_execute_is_not_taken_for_a_blocking_one():
    class Wrapping(AsyncSession):
        def execute(self, *args, **kwargs):
            return super().execute(*args, **kwargs)

    with pytest.raises(ConfigError, match="that connection is async"):
        App().submit_in(Wrapping(), JOB)


def test_a_missing_table_is_named_and_the_printed_statements_make_it():
    statements = CliRunner().invoke(main, ["outbox", "create", "sqlite:///shop.db", "--sql"]).stdout
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        with pytest.raises(sqlite3.OperationalError, match="broker-sched outbox create"):
            App().submit_in(connection, JOB)
        connection.executescript(statements)
        job = App().submit_in(connection, JOB)
        assert job.id in connection.execute("SELECT job FROM broker_sched_outbox").fetchone()[0]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("sqlite:///missing.db", "make it with `broker-sched outbox create`"),
        ("mysql://user:hunter2@host/shop", "expected sqlite:///PATH or postgresql://"),
    ],
)
def test_a_wrong_database_is_named(url, cause, tmp_path):
    done = CliRunner().invoke(main, ["outbox", "status"], env={"BROKER_SCHED_OUTBOX_URL": url})
    assert (done.exit_code, cause in done.stderr, "hunter2" in done.stderr) == (1, True, False)
    assert not list(tmp_path.iterdir())


def test_the_database_may_be_named_in_the_env_file(tmp_path):
    def create(*args, **env):
        return CliRunner().invoke(main, ["outbox", "create", *args], env=env)

    done = create()
    assert (done.exit_code, "or set BROKER_SCHED_OUTBOX_URL" in done.stderr) == (2, True)
    (tmp_path / ".env").write_text("BROKER_SCHED_OUTBOX_URL=sqlite:///file.db")
    assert "file.db" in create().stdout
    assert "variable.db" in create(BROKER_SCHED_OUTBOX_URL="sqlite:///variable.db").stdout
    assert "argument.db" in create("sqlite:///argument.db").stdout


def test_a_capture_keeps_the_job_and_needs_no_table():
    with Capture() as capture:
        App().submit_in(None, JOB)
        asyncio.run(App().submit_in_async(None, JOB))
    assert [job.args for job in capture.jobs] == [[1], [1]]


def test_a_capture_says_how_to_give_the_arguments():
    with Capture() as capture, pytest.raises(InvalidJob, match="by name in a dict"):
        capture.assert_submitted("send", 1)
