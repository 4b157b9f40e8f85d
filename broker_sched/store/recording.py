"""Writes what the tracker has read. Records apply in any order, any number of times."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from broker_sched.model import codec
from broker_sched.model.events import PHASE_DEAD_LETTER, Event
from broker_sched.store import outbox
from broker_sched.store.outbox import Outgoing
from broker_sched.store.schema import failed_attempts, jobs


class Copy(msgspec.Struct, gc=False):
    """A job as it was published."""

    id: str
    task: str | None
    queue: str
    priority: int | None
    submitted_at: float
    body: bytes


class Report(msgspec.Struct, gc=False):
    """A worker's event."""

    worker: str
    event: Event


class DeadLetter(msgspec.Struct, gc=False):
    event: Event
    properties: bytes
    """Kept for a replay."""


Record = Copy | Report | DeadLetter | Outgoing


class _Bulk:
    """A statement that is compiled once and takes tuples: binding by name costs more than SQL."""

    def __init__(
        self, table: sa.Table, columns: Sequence[str], on_conflict: Callable[[Any], Any]
    ) -> None:
        insert = sqlite.insert(table).values({name: sa.bindparam(name) for name in columns})
        compiled = on_conflict(insert.inline()).compile(dialect=sqlite.dialect())
        assert compiled.positiontup == list(columns), "name the columns in the table's order"
        self._sql = str(compiled)

    def run(self, connection: sa.Connection, rows: list[tuple[Any, ...]]) -> None:
        if rows:
            connection.exec_driver_sql(self._sql, rows)


def _fill_in_if_bare(insert: Any) -> Any:
    """An event may have come first."""
    return insert.on_conflict_do_update(
        index_elements=[jobs.c.id],
        set_={name: insert.excluded[name] for name in ("priority", "submitted_at", "body")},
        where=jobs.c.body.is_(None),
    )


def _replace_if_newer(insert: Any) -> Any:
    rank = ("generation", "attempt", "phase")
    changing = [name for name in _STATE if name not in ("id", "task", "queue", "submitted_at")]
    return insert.on_conflict_do_update(
        index_elements=[jobs.c.id],
        set_={name: insert.excluded[name] for name in changing},
        where=sa.tuple_(*(insert.excluded[name] for name in rank))
        > sa.tuple_(*(jobs.c[name] for name in rank)),
    )


_COPY = "id state task queue priority generation attempt phase submitted_at body".split()  # noqa: SIM905
_STATE = [c.name for c in jobs.c if c.name not in ("seq", "priority", "properties", "body")]

_copies = _Bulk(jobs, _COPY, _fill_in_if_bare)
_states = _Bulk(jobs, _STATE, _replace_if_newer)
_failures = _Bulk(failed_attempts, failed_attempts.c.keys(), lambda i: i.on_conflict_do_nothing())
_keep_properties = (
    jobs.update().where(jobs.c.id == sa.bindparam("job")).values(properties=sa.bindparam("kept"))
)


def record(connection: sa.Connection, records: Sequence[Record]) -> None:
    copies: list[tuple[Any, ...]] = []
    states: list[tuple[Any, ...]] = []
    failures: list[tuple[Any, ...]] = []
    letters: list[dict[str, Any]] = []
    outgoing: list[Outgoing] = []
    now = time.time()
    for r in records:
        if type(r) is Report:
            states.append(_state_row(r.event, r.event.phase, r.worker, now))
            if r.event.reason is not None and r.event.finished_at is not None:
                failures.append(_failure_row(r.event, r.worker))
        elif type(r) is Copy:
            copies.append(
                (r.id, "queued", r.task, r.queue, r.priority, 1, 1, 0, r.submitted_at, r.body)
            )
        elif type(r) is DeadLetter:
            states.append(_state_row(r.event, PHASE_DEAD_LETTER, None, now))
            letters.append({"job": r.event.id, "kept": r.properties})
        elif type(r) is Outgoing:
            outgoing.append(r)
    _copies.run(connection, copies)
    _states.run(connection, states)
    _failures.run(connection, failures)
    if letters:
        connection.execute(_keep_properties, letters)
    outbox.add(connection, outgoing)


def _state_row(e: Event, phase: int, worker: str | None, now: float) -> tuple[Any, ...]:
    error = e.error
    return (
        *(e.id, str(e.state), e.task, e.queue, e.generation, e.attempt, phase, e.picked_at or now),
        *(e.picked_at, e.started_at, e.finished_at, e.retry_at, worker if e.picked_at else None),
        *(e.reason, error and error.type, e.progress and codec.encode(e.progress)),
        *(error and codec.encode(error), bytes(e.result) or None),
    )


def _failure_row(e: Event, worker: str) -> tuple[Any, ...]:
    return (
        *(e.id, e.generation, e.attempt, worker, e.picked_at, e.started_at, e.finished_at),
        *(e.reason, e.error and codec.encode(e.error)),
    )
