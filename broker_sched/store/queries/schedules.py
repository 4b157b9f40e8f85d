"""Schedules, and those of their ticks that may overlap."""

from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from broker_sched.model.errors import JobNotFound, nearest
from broker_sched.model.masking import mask
from broker_sched.model.schedule import ALLOW, Schedule, ScheduleStatus, tick_id, warning_of
from broker_sched.model.times import moment
from broker_sched.protocol.requests import ListSchedules, SchedulePage
from broker_sched.settings import MIB
from broker_sched.store.schema import jobs, runs, schedules, ticks
from broker_sched.store.sql import (
    BulkInsert,
    Connection,
    Row,
    ids_within,
    in_chunk,
    overwrite,
    run_in_chunks,
    skip_existing,
)

read_schedule = msgspec.json.Decoder(Schedule).decode

_PAGE_BYTES = 4 * MIB


class ScheduleRow(NamedTuple):
    name: str
    app: str | None
    next_at: float | None
    spec: bytes


class Advance(NamedTuple):
    """A schedule's next time, and its latest tick if it has fired."""

    name: str
    next_at: float | None
    last_tick: float | None = None


_by_name = schedules.select().where(in_chunk(schedules.c.name))
_save = BulkInsert(
    schedules, ("name", "app", "paused", "next_at", "spec"), overwrite("app", "next_at", "spec")
)
_due = (
    sa.select(schedules.c.name, sa.func.length(schedules.c.spec))
    .where(schedules.c.next_at <= sa.bindparam("now"))
    .order_by(schedules.c.next_at)
    .limit(sa.bindparam("most"))
)
_advance = (
    schedules.update()
    .where(schedules.c.name == sa.bindparam("schedule"))
    .values(
        next_at=sa.bindparam("next"),
        last_tick=sa.func.coalesce(sa.bindparam("last", type_=sa.Double), schedules.c.last_tick),
    )
)


def get(connection: Connection, name: str) -> Row:
    if row := get_many(connection, [name]).get(name):
        return row
    known = connection.scalars(sa.select(schedules.c.name).limit(2000))
    raise JobNotFound(f"there is no schedule {name!r}{nearest(name, known)}")


def get_many(connection: Connection, names: Collection[str]) -> dict[str, Row]:
    return {row.name: row for row in run_in_chunks(connection, _by_name, names)}


def owners(connection: Connection, names: Collection[str]) -> list[Row]:
    """The name and app of each of the schedules that exists."""
    query = sa.select(schedules.c.name, schedules.c.app).where(in_chunk(schedules.c.name))
    return run_in_chunks(connection, query, names)


def names_of_app(connection: Connection, app: str) -> set[str]:
    return set(connection.scalars(sa.select(schedules.c.name).where(schedules.c.app == app)))


def names_with_task(connection: Connection, task: str, most: int) -> list[str]:
    """The schedules whose job, or one of whose steps, has this task."""
    entry = sa.literal(b'"task":' + msgspec.json.encode(task), sa.LargeBinary)
    position = sa.func.instr if connection.dialect.name == "sqlite" else sa.func.pg_catalog.position
    query = sa.select(schedules.c.name).where(position(schedules.c.spec, entry) > 0)
    return list(connection.scalars(query.order_by(schedules.c.name).limit(most)))


def due(connection: Connection, now: float, most: int) -> list[str]:
    """The names of the schedules that have been due longest, and no more than fit in memory."""
    return ids_within(connection.execute(_due, {"now": now, "most": most}).all())


def save(connection: Connection, rows: Sequence[ScheduleRow]) -> None:
    """Adds or replaces schedules. One that exists keeps its pause and its last tick."""
    _save.run(connection, [(row.name, row.app, False, row.next_at, row.spec) for row in rows])


def advance(connection: Connection, advances: Sequence[Advance]) -> None:
    rows = [{"schedule": a.name, "next": a.next_at, "last": a.last_tick} for a in advances]
    if rows:
        connection.execute(_advance, rows)


def set_paused(connection: Connection, name: str, is_paused: bool, next_at: float | None) -> None:
    change = schedules.update().values(paused=is_paused, next_at=next_at)
    connection.execute(change.where(schedules.c.name == name))


def remove(connection: Connection, names: Collection[str]) -> None:
    run_in_chunks(connection, schedules.delete().where(in_chunk(schedules.c.name)), names)


def status(connection: Connection, name: str) -> ScheduleStatus:
    return _status(get(connection, name))


def page(connection: Connection, wanted: ListSchedules) -> SchedulePage:
    query = schedules.select().where(schedules.c.name > (wanted.cursor or ""))
    found: list[ScheduleStatus] = []
    size = 0
    for row in connection.execute(query.order_by(schedules.c.name).limit(wanted.limit + 1)).all():
        if len(found) == wanted.limit or size > _PAGE_BYTES:
            return SchedulePage(found, cursor=found[-1].name)
        found.append(_status(row))
        size += len(row.spec)
    return SchedulePage(found, cursor=None)


def _status(row: Row) -> ScheduleStatus:
    schedule = read_schedule(row.spec)
    fields = msgspec.structs.asdict(schedule)
    given = {name: value for name, value in fields.items() if value is not None}
    return ScheduleStatus(
        name=row.name,
        app=row.app,
        paused=row.paused,
        next_at=row.next_at and moment(row.next_at),
        last_tick=row.last_tick and moment(row.last_tick),
        last_id=row.last_tick and tick_id(row.name, row.last_tick),
        schedule=mask(msgspec.to_builtins(given)),
        warning=warning_of(schedule),
    )


# The unfinished ticks of schedules that care about overlap


class TickState(StrEnum):
    STARTED = "started"
    QUEUED = "queued"
    """It waits for the tick before it to end."""
    HELD = "held"
    """It was queued when its schedule was paused."""


_add_tick = BulkInsert(ticks, on_conflict=skip_existing)


def add_tick(connection: Connection, name: str, tick: float, state: TickState) -> None:
    _add_tick.run(connection, [(name, tick, str(state))])


def restart_tick(connection: Connection, name: str, tick: float) -> None:
    """Counts a tick that runs once more as started, if overlap matters to its schedule."""
    if row := get_many(connection, [name]).get(name):
        schedule = read_schedule(row.spec)
        if schedule.overlap != ALLOW or schedule.after_each is not None:
            add_tick(connection, name, tick, TickState.STARTED)


def first_tick(connection: Connection, name: str, state: TickState) -> float | None:
    query = sa.select(sa.func.min(ticks.c.tick))
    first: float | None = connection.scalar(
        query.where(ticks.c.schedule == name, ticks.c.state == str(state))
    )
    return first


def start_queued_tick(connection: Connection, name: str, tick: float) -> None:
    """Marks the tick as started, and removes the job or run that stood in for it meanwhile."""
    change = ticks.update().values(state=str(TickState.STARTED))
    connection.execute(change.where(ticks.c.schedule == name, ticks.c.tick == tick))
    for table in (jobs, runs):
        connection.execute(table.delete().where(table.c.id == tick_id(name, tick)))


def change_ticks(connection: Connection, name: str, old: TickState, new: TickState) -> None:
    change = ticks.update().values(state=str(new))
    connection.execute(change.where(ticks.c.schedule == name, ticks.c.state == str(old)))


def remove_tick(connection: Connection, name: str, tick: float) -> bool:
    """Returns whether the tick was there."""
    statement = ticks.delete().where(ticks.c.schedule == name, ticks.c.tick == tick)
    return connection.execute(statement).rowcount > 0


def remove_all_ticks(connection: Connection, names: Collection[str]) -> list[Row]:
    statement = ticks.delete().where(in_chunk(ticks.c.schedule)).returning(*ticks.c)
    return run_in_chunks(connection, statement, names)
