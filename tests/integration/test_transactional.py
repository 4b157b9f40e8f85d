"""Jobs that are submitted inside the user's transaction, and the relay that forwards them."""

import asyncio
import contextlib
import json
import sqlite3

import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from broker_sched import Limit, ResultTimeout, current_job
from broker_sched.transactional.relay import forward_some
from broker_sched.transactional.table import HeldRows, OutboxTable
from tests.support.lab import until

INSERT = sa.text("INSERT INTO broker_sched_outbox (job, headers) VALUES (:job, :headers)")


def with_driver(url, sqlite="sqlite"):
    return url.replace("postgresql:", "postgresql+psycopg:").replace("sqlite:", f"{sqlite}:")


@pytest.fixture(params=["sqlite", "postgresql"])
def shop_url(request, tmp_path):
    """The user's own database."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/shop.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def table(shop_url):
    with contextlib.closing(OutboxTable(shop_url)) as table:
        table.create()
        yield table


@pytest.fixture
def shop(shop_url, table):
    engine = sa.create_engine(with_driver(shop_url))
    yield engine
    engine.dispose()


def insert(connection, job, headers=None):
    text = job if isinstance(job, str) else json.dumps(job)
    connection.execute(INSERT, {"job": text, "headers": headers})


def test_a_job_exists_if_and_only_if_its_transaction_commits(lab, shop, shop_url):
    app = lab.app()

    @app.task(queue="mail", priority="high", limits=[Limit("one", concurrency=1)])
    def confirm(label: str) -> list[str]:
        return [label, current_job().queue]

    def driver():
        if shop_url.startswith("sqlite"):
            return contextlib.closing(sqlite3.connect(shop.url.database))
        return psycopg.connect(shop_url)

    def both_ways(connect, label):
        with connect() as connection:
            dropped = app.submit_in(connection, confirm.prepare("dropped"))
            connection.rollback()
            kept = app.submit_in(connection, confirm.prepare(label))
            connection.commit()
        return dropped, kept

    async def asynchronously():
        engine = create_async_engine(with_driver(shop_url, "sqlite+aiosqlite"))
        ways = [AsyncSession(engine), engine.connect()]
        if shop_url.startswith("postgresql"):
            ways.append(await psycopg.AsyncConnection.connect(shop_url))
        for way in ways:
            async with way as connection:
                await app.submit_in_async(connection, confirm.prepare("dropped"))
                await connection.rollback()
                job = await app.submit_in_async(connection, confirm.prepare("async"))
                await connection.commit()
            assert await job.result(30) == ["async", "mail"]
        await engine.dispose()
        return len(ways)

    with app.running():
        relay = lab.start("outbox", "relay", shop_url).says("the relay is ready")
        relay.says(f"to namespace {lab.namespace}")
        for connect in (lambda: Session(shop), shop.connect, driver):
            dropped, kept = both_ways(connect, "it's 100% :text é")
            assert kept.result(30) == ["it's 100% :text é", "mail"]
            assert kept.status().priority == 7
        count = 3 + asyncio.run(asynchronously())
        with pytest.raises(ResultTimeout):
            dropped.result(0.2)
        assert app.stats().total == count
    assert (relay.stop(), "hunter2" in relay.output) == (0, False)


@pytest.mark.parametrize("shop_url", ["postgresql"], indirect=True)
def test_a_url_for_asyncpg_keeps_its_meaning(cli, table, shop_url):
    url = shop_url.replace(":", "+asyncpg:", 1) + "?prepared_statement_cache_size=0&ssl="
    assert cli("outbox", "status", url + "prefer").exit_code == 0
    assert "does not support SSL" in cli("outbox", "status", url + "require").stderr


@pytest.mark.parametrize("shop_url", ["sqlite"], indirect=True)
def test_a_relay_takes_the_settings_of_an_app_that_it_is_given(lab, shop, shop_url):
    source = f"from broker_sched import App\napp = App(namespace={lab.namespace!r})"
    (lab.folder / "shop_app.py").write_text(source)
    with shop.begin() as connection:
        insert(connection, {"task": "add", "args": [2, 3], "id": "sum"})
    lab.fleet()
    lab.start("outbox", "relay", shop_url, "--app", "shop_app", namespace="another")
    until(lambda: lab.client.request("jobs.list")["jobs"])
    assert lab.client.job("sum").result(30) == 5


def test_a_bad_row_is_set_aside_with_its_cause_and_can_be_mended(lab, cli, shop, table, shop_url):
    bad = {
        "not UTF-8 JSON": ("{", None),
        "did you mean 'args'": ({"task": "add", "arg": []}, None),
        "over the limit of 1,048,576": ({"task": "add", "args": ["x" * 1_200_000]}, None),
        "column `headers` is invalid": ({"task": "noop"}, "[]"),
        "is reserved": ({"task": "noop"}, '{"sched-granted": 1}'),
        "sched-limits is invalid": ({"task": "noop"}, '{"sched-limits": "many"}'),
    }
    lab.fleet()
    with shop.begin() as connection:
        for job, headers in bad.values():
            insert(connection, job, headers)
        insert(connection, {"task": "sleep", "args": ["good"]})
    assert json.loads(cli("outbox", "status", shop_url, "--json").stdout)["waiting"] == 7
    assert (forward_some(table, lab.client), forward_some(table, lab.client)) == (7, 0)
    rows = [
        line for line in cli("outbox", "status", shop_url).stdout.splitlines() if "row " in line
    ]
    assert [cause for cause, row in zip(bad, rows, strict=True) if cause not in row] == []
    with shop.begin() as connection:
        mended = {"job": json.dumps({"task": "sleep", "args": ["mended"]})}
        change = "UPDATE broker_sched_outbox SET job = :job, error = NULL WHERE seq = 1"
        connection.execute(sa.text(change), mended)
    assert forward_some(table, lab.client) == 1
    until(lambda: sorted(lab.started()) == ["good", "mended"])


def test_rows_that_are_forwarded_twice_run_once(lab, shop, table, monkeypatch):
    lab.fleet()
    with shop.begin() as connection:
        insert(connection, {"task": "sleep", "args": ["no id"]})
        insert(connection, {"task": "sleep", "args": ["own id"], "id": "own"})
        insert(connection, {"task": "exclusive", "args": ["limited"]})
    lab.open_gate("open")
    with monkeypatch.context() as patch:  # As when the relay dies after the confirm.
        patch.setattr(HeldRows, "settle", lambda *_: None)
        assert forward_some(table, lab.client) == forward_some(table, lab.client) == 3
    until(lambda: lab.client.stats().counts.get("succeeded") == 3)
    assert (forward_some(table, lab.client), forward_some(table, lab.client)) == (3, 0)
    lab.client.submit("sleep", args=["last"], delay=0).result(30)
    assert sorted(lab.started()) == ["last", "limited", "no id", "own id"]


@pytest.mark.parametrize("shop_url", ["postgresql"], indirect=True)
def test_a_row_that_commits_late_is_not_skipped_and_relays_take_different_rows(lab, shop, table):
    with shop.connect() as slow:
        insert(slow, {"task": "noop", "id": "early"})
        with shop.begin() as quick:
            insert(quick, {"task": "noop", "id": "late"})
        with table.hold(1000, 30) as held:
            assert (len(held.rows), forward_some(table, lab.client)) == (1, 0)
        assert forward_some(table, lab.client) == 1
        slow.commit()
    assert forward_some(table, lab.client) == 1
    lab.server()
    assert [lab.client.job(each).status().task for each in ("early", "late")] == ["noop"] * 2


@pytest.mark.parametrize("shop_url", ["sqlite"], indirect=True)
def test_values_that_only_sqlite_would_store_hold_up_no_other_row(lab, shop, table):
    statement = """INSERT INTO broker_sched_outbox (job, {}) VALUES ('{{"task": "noop"}}', {})"""
    with shop.begin() as connection:
        connection.exec_driver_sql(statement.format("created_at", "datetime('now')"))
    assert table.status(5).oldest_age is None
    with shop.begin() as connection:
        connection.exec_driver_sql(statement.format("id", "CAST(x'ff' AS TEXT)"))
        insert(connection, {"task": "noop"})
    assert forward_some(table, lab.client) == 3
    status = table.status(5)
    assert (status.waiting, [row.seq for row in status.first_set_aside]) == (0, [1, 2])
