import asyncio
import contextlib
import sqlite3

import msgspec
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import given
from hypothesis import strategies as st

from broker_sched import ConfigError, State
from broker_sched.engine.record import record
from broker_sched.model.outcome import Error, Progress
from broker_sched.protocol.events import Event
from broker_sched.settings import load_settings
from broker_sched.store import schema
from broker_sched.store.database import BadData, Database, StoreUnavailable
from broker_sched.store.queries import job_status
from broker_sched.store.rows import Copy, DeadLetter, Report
from tests.support.store import Store


def use(work, **settings):
    async def main():
        database = Database(load_settings(**settings))
        try:
            await database.open()
            return await database.write(work)
        finally:
            await database.close()

    return asyncio.run(main())


def test_the_migrations_produce_the_schema(database_url):
    def differences(connection):
        return compare_metadata(MigrationContext.configure(connection), schema.metadata)

    assert use(differences, database_url=database_url) == []


def report(state, **fields):
    return Report("w", Event("a", state, "default", "t", picked_at=2, started_at=3, **fields))


FAILURE = {"finished_at": 4, "reason": "exception", "error": Error("E", "m", "trace")}
LIFE = [
    Copy("a", "t", "default", 4, 1, b'{"task": "t"}'),
    report(State.RUNNING),
    report(State.RUNNING, updates=1, progress=Progress(1)),
    report(State.QUEUED, restarts=1),
    report(State.RUNNING, restarts=1),
    report(State.RETRYING, restarts=1, retry_at=5, **FAILURE),
    report(State.RUNNING, attempt=2),
    report(State.FAILED, attempt=2, **FAILURE),
    DeadLetter(
        Event("a", State.FAILED, "default", "t", attempt=2, finished_at=9, reason="r"),
        b"",
        b'{"task": "t"}',
    ),
    report(State.RUNNING, generation=2),
    report(State.SUCCEEDED, generation=2, finished_at=6, result=msgspec.Raw(b"7")),
]


@pytest.fixture
def status_after(database_url):
    with Store(database_url) as store:

        def apply(batches):
            with store.scratch():
                for batch in batches:
                    # The tracker reads a letter as a copy too.
                    copies = [LIFE[0] for r in batch if isinstance(r, DeadLetter)]
                    store.run(record, [*copies, *batch])
                return job_status.status(store.connection, "a")

        yield apply


def test_each_record_moves_the_job_on(status_after):
    states = [status_after([LIFE[:n]]).state for n in range(1, len(LIFE) + 1)]
    assert " ".join(states) == (
        "queued running running queued running retrying running failed failed running succeeded"
    )


@given(data=st.data())
def test_records_apply_in_any_order_any_number_of_times(status_after, data):
    life = LIFE[: data.draw(st.integers(1, len(LIFE)))]
    arrivals = data.draw(st.permutations(life + data.draw(st.lists(st.sampled_from(life)))))
    size = data.draw(st.integers(1, 5))
    batches = [arrivals[n : n + size] for n in range(0, len(arrivals), size)]
    assert status_after(batches) == status_after([r] for r in life)


def test_an_attempts_first_outcome_stands(status_after):
    success = report(State.SUCCEEDED, finished_at=6, result=msgspec.Raw(b"7"))
    status = status_after([[success], [report(State.FAILED, attempt=n, **FAILURE) for n in (1, 2)]])
    assert (status.state, status.result, len(status.attempts)) == ("succeeded", 7, 1)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("jobs.db", "expected sqlite:///PATH"),
        ("sqlite://", "path of a file"),
        ("mysql://u:hunter2@localhost/db", "no store for mysql"),
        ("sqlite:///no/such/folder.db", "cannot open the database"),
        ("sqlite:///text.db", "not a database"),
        ("sqlite:///newer.db", "newer version"),
    ],
)
def test_a_database_that_cannot_be_used(tmp_path, url, cause):
    (tmp_path / "text.db").write_text("notes\n" * 100)
    with contextlib.closing(sqlite3.connect("newer.db")) as newer:
        newer.executescript("CREATE TABLE alembic_version AS SELECT '9999' AS version_num")
    with pytest.raises(ConfigError, match=cause) as error:
        use(lambda _: None, database_url=url)
    assert "hunter2" not in str(error.value)


def test_a_sqlite_without_returning_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(ConfigError, match=r"has SQLite 3\.34\.1, and the server needs 3\.35"):
        use(lambda _: None, database_url="sqlite:///jobs.db")


@pytest.mark.parametrize(
    ("sql", "error"),
    [
        ("DO $$ BEGIN RAISE 'a trigger says no'; END $$", BadData),
        ("SELECT no_such_function()", BadData),
        ("SELECT * FROM no_such_table", StoreUnavailable),
        ("SELECT pg_terminate_backend(pg_backend_pid())", StoreUnavailable),
    ],
)
def test_a_permanent_error_is_told_from_an_outage(postgres, sql, error):
    with pytest.raises(error):
        use(
            lambda connection: connection.exec_driver_sql(sql), database_url=postgres.new_database()
        )


def test_two_namespaces_cannot_share_a_database():
    use(lambda _: None, database_url="sqlite:///one.db", namespace="a")
    with pytest.raises(ConfigError, match="jobs of namespace 'a'"):
        use(lambda _: None, database_url="sqlite:///one.db", namespace="b")
