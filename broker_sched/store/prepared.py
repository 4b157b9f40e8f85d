"""Runs a frequent statement straight on SQLite's driver.

SQLAlchemy takes ten times as long over a statement about one job as SQLite does, and a step of a
chain waits for eighteen in a row. It is also slow to spell out a long `IN`. So SQLAlchemy compiles
each statement once, and is then left out. On PostgreSQL the round trip outweighs it.
"""

import collections
import sqlite3
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.types import NullType

CHUNK = "chunk"
"""The parameter that holds the values of an `IN`."""

_PLAIN_TYPES = (sa.String, sa.Integer, sa.Float, sa.Numeric, sa.Boolean, sa.LargeBinary, NullType)
"""Those whose values the driver takes with no help from SQLAlchemy."""

_by_statement: weakref.WeakKeyDictionary[Any, dict[tuple[str, ...], "_Prepared"]] = (
    weakref.WeakKeyDictionary()
)
"""By statement, and then by the names of the parameters that it is given."""


def run(connection: sa.Connection, statement: Any, params: Mapping[str, Any]) -> list[Any]:
    """Runs a statement and returns its rows. It is quick for one that a module keeps."""
    if connection.dialect.name == "sqlite":
        # Most statements that are seen for the first time are never seen again.
        if (known := _by_statement.get(statement)) is None:
            _by_statement[statement] = {}
        else:
            if (prepared := known.get(names := tuple(params))) is None:
                prepared = known[names] = _Prepared(statement, connection.dialect, params)
            return prepared.run(connection, params)
    result = connection.execute(statement, params)
    return list(result) if result.returns_rows else []


def on_driver(connection: sa.Connection, sql: str, values: Sequence[Any] = ()) -> list[Any]:
    """Runs SQL on SQLite, and raises what SQLAlchemy would."""
    driver: Any = connection.connection.dbapi_connection
    try:
        rows: list[Any] = driver.execute(sql, values).fetchall()
    except sqlite3.Error as error:
        raise sa.exc.DBAPIError.instance(sql, None, error, sqlite3.Error) from error
    return rows


class _Prepared:
    def __init__(self, statement: Any, dialect: sa.Dialect, example: Mapping[str, Any]) -> None:
        compiled = statement.compile(dialect=dialect, column_keys=list(example))
        one_value = {CHUNK: [None]} if CHUNK in example else {}
        expanded = compiled.construct_expanded_state({**example, **one_value})
        assert expanded.parameter_expansion.keys() & example.keys() <= {CHUNK}, "only one list"
        assert all(isinstance(each.type, _PLAIN_TYPES) for each in compiled.binds.values())
        self._names: list[str] = list(expanded.positiontup)
        self._between_values = expanded.statement.split("?")
        assert len(self._between_values) == len(self._names) + 1, "each ? stands for a value"
        self._chunk_name = expanded.parameter_expansion.get(CHUNK, [CHUNK])[0]
        given = {*example, self._chunk_name}
        self._constants = {n: v for n, v in expanded.parameters.items() if n not in given}
        columns = statement.exported_columns
        self._row: Any = collections.namedtuple("Row", columns.keys(), rename=True)  # type: ignore[misc]
        self._converters: list[tuple[int, Callable[[Any], Any]]] = [
            (index, convert)
            for index, column in enumerate(columns)
            if (convert := column.type.dialect_impl(dialect).result_processor(dialect, None))
        ]

    def run(self, connection: sa.Connection, params: Mapping[str, Any]) -> list[Any]:
        by_name = {**self._constants, **params}
        sql = [self._between_values[0]]
        values: list[Any] = []
        for name, text_after in zip(self._names, self._between_values[1:], strict=True):
            given = params[CHUNK] if name == self._chunk_name else [by_name[name]]
            sql += ",".join("?" * len(given)), text_after
            values += given
        return [self._as_row(list(row)) for row in on_driver(connection, "".join(sql), values)]

    def _as_row(self, values: list[Any]) -> Any:
        for index, convert in self._converters:
            values[index] = convert(values[index])
        return self._row._make(values)
