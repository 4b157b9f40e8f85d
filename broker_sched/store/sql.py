"""Ways to run a statement over many rows, the same on SQLite and PostgreSQL."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from broker_sched.model.states import State
from broker_sched.store import prepared
from broker_sched.store.prepared import CHUNK

T = TypeVar("T")
Row = Any
Connection = sa.Connection
Condition = sa.ColumnElement[bool]

DatabaseError = sa.exc.DBAPIError

IS_EXCLUSIVE = "is_exclusive"
"""The key in a connection's `info` for whether its transaction is the only one that writes."""

_MOST_VALUES = 500
_MOST_INSERTED = 5000
_ROWS_AT_ONCE = 32


class NeedsExclusive(Exception):
    """A transaction that runs beside others must start over as the only one that writes."""


def chunks(items: Collection[T], size: int = _MOST_VALUES) -> Iterator[list[T]]:
    listed = list(items)
    return (listed[start : start + size] for start in range(0, len(listed), size))


class _InChunk(FunctionElement[bool]):
    """A condition that each database spells in its own way."""

    inherit_cache = True


@compiles(_InChunk, "sqlite")
def _in_list(element: _InChunk, compiler: Any, **options: Any) -> Any:
    (column,) = element.clauses
    return compiler.process(column.in_(sa.bindparam(CHUNK, expanding=True)), **options)


@compiles(_InChunk, "postgresql")
def _in_array(element: _InChunk, compiler: Any, **options: Any) -> Any:
    """One array costs a third of what as many parameters do, and the statement can be prepared."""
    (column,) = element.clauses
    values = sa.bindparam(CHUNK, type_=postgresql.ARRAY(column.type))
    return compiler.process(column == sa.any_(values), **options)


def in_chunk(column: sa.ColumnElement[Any]) -> Condition:
    """The condition `column IN (...)`, whose values `run_in_chunks` fills in."""
    return _InChunk(column)


def run_in_chunks(
    connection: Connection, statement: sa.Executable, values: Collection[Any], **params: Any
) -> list[Row]:
    """Runs a statement with an `in_chunk` condition over any number of values."""
    rows: list[Row] = []
    for chunk in chunks(values):
        rows += prepared.run(connection, statement, {CHUNK: chunk, **params})
    return rows


def look_up_each(
    query: Callable[[Any], sa.Select[Any]],
) -> Callable[[Connection, Collection[str]], dict[str, Any]]:
    """Makes a function that runs a query of one value for many names, in one statement.

    Unlike a GROUP BY, that costs one probe of an index for each name.
    """
    document = sa.bindparam("names", type_=sa.Text)
    statements = {}
    for dialect, function in (
        ("sqlite", sa.func.json_each(document)),
        ("postgresql", sa.func.json_array_elements_text(sa.cast(document, postgresql.JSON))),
    ):
        name = function.table_valued("value").c.value
        statements[dialect] = sa.select(name, query(name).scalar_subquery())

    def look_up(connection: Connection, names: Collection[str]) -> dict[str, Any]:
        given = {"names": msgspec.json.encode(list(names)).decode()}
        rows = prepared.run(connection, statements[connection.dialect.name], given)
        return {name: value for name, value in rows if value is not None}

    return look_up


def columns(table: sa.Table, *names: str) -> list[sa.Column[Any]]:
    return [table.c[name] for name in names]


def unindexed(column: sa.ColumnElement[str]) -> sa.ColumnElement[str]:
    """The same text, in a form for which the planner cannot choose the column's index."""
    return column + ""


def state_in(column: sa.ColumnElement[str], states: Iterable[State | None]) -> Condition:
    return column.in_([str(state) for state in states if state is not None])


def distinct_values(
    connection: Connection, column: sa.Column[str], most: int | None = None, after: str = ""
) -> list[str]:
    """The values of an indexed column, at the cost of one probe each."""
    query = sa.select(sa.func.min(column)).where(column > sa.bindparam("after"))
    values: list[str] = []
    value: str | None = after
    while len(values) != most and (value := connection.scalar(query, {"after": value})):
        values.append(value)
    return values


def ids_within(sizes: Iterable[Sequence[Any]], most_bytes: int = 4 * 1024 * 1024) -> list[Any]:
    """The first ids of (id, size) rows, up to and including the one that passes `most_bytes`."""
    ids, total = [], 0
    for row_id, size in sizes:
        ids.append(row_id)
        total += size or 0
        if total > most_bytes:
            break
    return ids


@contextlib.contextmanager
def savepoint(connection: Connection) -> Iterator[None]:
    """Undoes the statements of its block if that raises."""
    if connection.dialect.name != "sqlite":
        with connection.begin_nested():
            yield
        return
    prepared.on_driver(connection, "SAVEPOINT block")
    try:
        yield
    except BaseException as error:
        # A full disk or a lack of memory may have ended the whole transaction. Only a database's
        # error says so. For any other, the rollback fails, and keeps the caller from going on.
        driver: Any = connection.connection.dbapi_connection
        if driver.in_transaction or not isinstance(error, DatabaseError):
            prepared.on_driver(connection, "ROLLBACK TO block")
            prepared.on_driver(connection, "RELEASE block")
        raise
    prepared.on_driver(connection, "RELEASE block")


def cause_of(error: Exception) -> str:
    """An error's first line, without the statement. PostgreSQL's other lines quote the data."""
    return str(getattr(error, "orig", error)).partition("\n")[0]


def skip_existing(insert: Any) -> Any:
    return insert.on_conflict_do_nothing()


def overwrite(*names: str) -> Callable[[Any], Any]:
    """An `on_conflict` that replaces these columns of the row with the same primary key."""
    return lambda insert: insert.on_conflict_do_update(
        index_elements=list(insert.table.primary_key),
        set_={name: insert.excluded[name] for name in names},
    )


class BulkInsert:
    """An insert that is compiled once and takes tuples: binding by name costs more than the SQL.

    On PostgreSQL all rows travel as one JSON document, in one statement. That is several times
    as fast as a statement for each row, and unlike COPY it can upsert and needs no temporary
    table. So no two of the rows may update the same stored row.
    """

    def __init__(
        self,
        table: sa.Table,
        names: Sequence[str] = (),
        on_conflict: Callable[[Any], Any] = lambda insert: insert,
        *,
        lock_order: str | None = None,
    ) -> None:
        """With `lock_order`, PostgreSQL writes in the order of that column, so that two servers
        cannot deadlock. The rows' `seq` still follows the order in which they were given.
        """
        names = list(names or table.c.keys())
        insert = sqlite.insert(table).values({n: sa.bindparam(n) for n in names}).inline()
        compiled = on_conflict(insert).compile(dialect=sqlite.dialect(paramstyle="qmark"))
        assert compiled.positiontup == names, "name the columns in the table's order"
        self._sqlite = str(compiled)
        one_row = f"({', '.join('?' * len(names))})"
        assert self._sqlite.count(f"VALUES {one_row}") == 1
        all_rows = ", ".join([one_row] * _ROWS_AT_ONCE)
        self._sqlite_for_many = self._sqlite.replace(f"VALUES {one_row}", f"VALUES {all_rows}")

        rows = _rows_from_json(table, names, lock_order)
        from_json = postgresql.insert(table).from_select(list(rows.selected_columns.keys()), rows)
        dialect = postgresql.dialect(paramstyle="format")  # type: ignore[no-untyped-call]
        self._postgresql = str(on_conflict(from_json).compile(dialect=dialect))

    def run(self, connection: Connection, rows: Sequence[tuple[Any, ...]]) -> None:
        if not rows:
            return
        if connection.dialect.name == "sqlite":
            self._run_on_sqlite(connection, rows)
            return
        for chunk in chunks(rows, _MOST_INSERTED):
            connection.exec_driver_sql(self._postgresql, (msgspec.json.encode(chunk).decode(),))

    def _run_on_sqlite(self, connection: Connection, rows: Sequence[tuple[Any, ...]]) -> None:
        """After each statement this thread must win Python's lock back, so it sends many rows."""
        for chunk in chunks(rows, _ROWS_AT_ONCE):
            if len(chunk) == _ROWS_AT_ONCE:
                values = list(itertools.chain.from_iterable(chunk))
                prepared.on_driver(connection, self._sqlite_for_many, values)
            else:
                for row in chunk:
                    prepared.on_driver(connection, self._sqlite, row)


def _rows_from_json(table: sa.Table, names: list[str], lock_order: str | None) -> sa.TextualSelect:
    """A query for the rows in a JSON array of arrays, in which bytes are written in base64."""
    values = {}
    for index, name in enumerate(names):
        sql_type = table.c[name].type.compile(postgresql.dialect())  # type: ignore[no-untyped-call]
        text = f"(fields ->> {index})"
        values[name] = f"decode({text}, 'base64')" if sql_type == "BYTEA" else f"{text}::{sql_type}"
    source = "SELECT value AS fields FROM jsonb_array_elements(CAST(:document AS jsonb))"
    if lock_order is None:
        sql = f"SELECT {', '.join(values.values())} FROM ({source}) AS given"
    else:
        numbered = source.replace("SELECT", f"SELECT nextval('{table.name}_seq_seq') AS seq,")
        order = f'{values[lock_order]} COLLATE "C"'
        values["seq"] = "seq"
        sql = f"SELECT {', '.join(values.values())} FROM ({numbered}) AS given ORDER BY {order}"
    return sa.text(sql.replace("::", r"\:\:")).columns(*map(sa.column, values))
