"""Ways to run statements over many rows, the same on SQLite and PostgreSQL."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

T = TypeVar("T")
Row = Any

_MOST_VALUES = 500
_DIALECTS: dict[str, Any] = {"sqlite": (sqlite, "qmark"), "postgresql": (postgresql, "format")}


def chunks(items: Collection[T], size: int = _MOST_VALUES) -> Iterator[list[T]]:
    listed = list(items)
    return (listed[start : start + size] for start in range(0, len(listed), size))


def among(column: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
    """The condition for `each`."""
    return column.in_(sa.bindparam("among", expanding=True))


def each(
    connection: sa.Connection, statement: sa.Executable, values: Collection[Any], **params: Any
) -> list[Row]:
    """Runs a statement with an `among` condition over any number of values."""
    rows: list[Row] = []
    for chunk in chunks(values):
        result = connection.execute(statement, {"among": chunk, **params})
        rows += result.all() if result.returns_rows else ()
    return rows


def skip_existing(insert: Any) -> Any:
    return insert.on_conflict_do_nothing()


class Bulk:
    """An insert that is compiled once and takes tuples: binding by name costs more than SQL."""

    def __init__(
        self,
        table: sa.Table,
        columns: Sequence[str] = (),
        on_conflict: Callable[[Any], Any] = lambda insert: insert,
    ) -> None:
        columns = list(columns or table.c.keys())
        self._sql = {}
        for name, (module, style) in _DIALECTS.items():
            insert = module.insert(table).values({c: sa.bindparam(c) for c in columns}).inline()
            compiled = on_conflict(insert).compile(dialect=module.dialect(paramstyle=style))
            assert compiled.positiontup == columns, "name the columns in the table's order"
            self._sql[name] = str(compiled)

    def run(self, connection: sa.Connection, rows: Sequence[tuple[Any, ...]]) -> None:
        for chunk in chunks(rows, 5000):
            connection.exec_driver_sql(self._sql[connection.dialect.name], chunk)
