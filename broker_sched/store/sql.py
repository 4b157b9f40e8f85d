"""Ways to run a statement over many rows, the same on SQLite and PostgreSQL."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from broker_sched.model.states import State

T = TypeVar("T")
Row = Any
Connection = sa.Connection
Condition = sa.ColumnElement[bool]

DATABASE_FAULTS = (sa.exc.OperationalError, sa.exc.InterfaceError)
"""The errors that say nothing about the data, such as a lost connection."""

_MOST_VALUES = 500
_MOST_INSERTED = 5000
_DIALECTS: dict[str, Any] = {"sqlite": (sqlite, "qmark"), "postgresql": (postgresql, "format")}


def chunks(items: Collection[T], size: int = _MOST_VALUES) -> Iterator[list[T]]:
    listed = list(items)
    return (listed[start : start + size] for start in range(0, len(listed), size))


def in_chunk(column: sa.ColumnElement[Any]) -> Condition:
    """The condition `column IN (...)`, whose values `run_in_chunks` fills in."""
    return column.in_(sa.bindparam("chunk", expanding=True))


def run_in_chunks(
    connection: Connection, statement: sa.Executable, values: Collection[Any], **params: Any
) -> list[Row]:
    """Runs a statement with an `in_chunk` condition over any number of values."""
    rows: list[Row] = []
    for chunk in chunks(values):
        result = connection.execute(statement, {"chunk": chunk, **params})
        if result.returns_rows:
            rows += result.all()
    return rows


def columns(table: sa.Table, *names: str) -> list[sa.Column[Any]]:
    return [table.c[name] for name in names]


def unindexed(column: sa.ColumnElement[str]) -> sa.ColumnElement[str]:
    """The same text, in a form for which the planner cannot choose the column's index."""
    return column + ""


def state_in(column: sa.ColumnElement[str], states: Iterable[State | None]) -> Condition:
    return column.in_([str(state) for state in states if state is not None])


def ids_within(sizes: Iterable[Row], most_bytes: int = 16 * 1024 * 1024) -> list[str]:
    """The first ids of (id, size) rows, up to and including the one that passes `most_bytes`."""
    ids, total = [], 0
    for row_id, size in sizes:
        ids.append(row_id)
        total += size or 0
        if total > most_bytes:
            break
    return ids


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
    """An insert that is compiled once and takes tuples: binding by name costs more than the SQL."""

    def __init__(
        self,
        table: sa.Table,
        names: Sequence[str] = (),
        on_conflict: Callable[[Any], Any] = lambda insert: insert,
    ) -> None:
        names = list(names or table.c.keys())
        self._sql = {}
        for dialect, (module, style) in _DIALECTS.items():
            insert = module.insert(table).values({n: sa.bindparam(n) for n in names}).inline()
            compiled = on_conflict(insert).compile(dialect=module.dialect(paramstyle=style))
            assert compiled.positiontup == names, "name the columns in the table's order"
            self._sql[dialect] = str(compiled)

    def run(self, connection: Connection, rows: Sequence[tuple[Any, ...]]) -> None:
        for chunk in chunks(rows, _MOST_INSERTED):
            connection.exec_driver_sql(self._sql[connection.dialect.name], chunk)
