"""The shortcut past SQLAlchemy must agree with SQLAlchemy."""

import pytest
import sqlalchemy as sa

from broker_sched.model.workflow import Step
from broker_sched.store.backends import is_about_the_data
from broker_sched.store.schema import facts, steps
from broker_sched.store.sql import BulkInsert, DatabaseError, in_chunk, run_in_chunks, savepoint
from tests.support.store import Store, start


def test_a_statement_gives_the_same_rows_each_time(engine):
    start(engine, a=Step("t"), b=Step("t", after=["a"]))
    query = sa.select(steps, (steps.c.level + 1).label("next")).where(
        in_chunk(steps.c.name), steps.c.run_id == sa.bindparam("run"), steps.c.level.in_([0, 1, 2])
    )
    for name in "aaab":
        (expected,) = engine.connection.execute(query, {"chunk": [name], "run": "r"})
        (row,) = run_in_chunks(engine.connection, query, [name], run="r")
        assert repr(row._asdict()) == repr(expected._asdict())
    assert run_in_chunks(engine.connection, query, ["a"], run="another") == []


def test_a_statement_takes_any_number_of_values_beside_its_other_parameters(engine):
    names = [f"name {n}?" for n in range(1200)]
    BulkInsert(facts).run(engine.connection, [(name, name[-2]) for name in names])
    query = sa.select(facts.c.name).where(
        facts.c.value != "0", in_chunk(facts.c.name), facts.c.value != sa.bindparam("other")
    )
    for count in (3, 4, 1, 500, 501, 1200):
        rows = run_in_chunks(engine.connection, query, names[2 : 2 + count], other="1")
        expected = [name for name in names[2 : 2 + count] if name[-2] not in "01"]
        assert sorted(row.name for row in rows) == sorted(expected)


def test_a_refused_row_undoes_only_its_savepoint(engine):
    connection, insert = engine.connection, BulkInsert(facts)
    with savepoint(connection):
        insert.run(connection, [(f"kept {n}", "") for n in range(70)])
        with pytest.raises(DatabaseError), savepoint(connection):
            insert.run(connection, [*((f"undone {n}", "") for n in range(40)), ("kept 0", "")])
    assert set(connection.scalars(sa.select(facts.c.name))) == {f"kept {n}" for n in range(70)}


def test_a_savepoint_does_not_hide_that_its_transaction_is_gone(tmp_path):
    def run_out_of_memory(connection):
        connection.connection.dbapi_connection.rollback()
        raise MemoryError

    with Store(f"sqlite:///{tmp_path}/jobs.db") as store, store.scratch():
        with pytest.raises(DatabaseError) as raised, savepoint(store.connection):
            run_out_of_memory(store.connection)
        assert not is_about_the_data(store.connection, raised.value)
