"""Creating, changing, removing and reading schedules."""

import itertools
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from broker_sched.engine.schedules import ticks as ticking
from broker_sched.engine.schedules.ticks import read_schedule
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model import codec
from broker_sched.model import schedule as rules
from broker_sched.model.errors import JobNotFound, RequestFailed, nearest
from broker_sched.model.masking import mask
from broker_sched.model.schedule import MOST_TICKS, Schedule, ScheduleStatus, tick_id
from broker_sched.model.times import moment
from broker_sched.protocol.requests import (
    Backfill,
    EditSchedule,
    ListSchedules,
    SchedulePage,
    Synced,
)
from broker_sched.settings import MIB
from broker_sched.store.schema import schedules
from broker_sched.store.sql import Bulk, Row, among, each

_TIMING = ("cron", "every", "after_each")
_SCHEDULE = codec.Reader(Schedule, "schedule")

_save = Bulk(
    schedules,
    on_conflict=lambda insert: insert.on_conflict_do_update(
        index_elements=["name"], set_={n: insert.excluded[n] for n in ("app", "next_at", "spec")}
    ),
)
_by_name = schedules.select().where(among(schedules.c.name))


def put(turn: UnitOfWork, wanted: Sequence[Schedule], app: str | None = None) -> int:
    """Returns how many changed. A pause stays, and so does the next tick if the timing does."""
    known = {row.name: row for row in each(turn.connection, _by_name, [s.name for s in wanted])}
    rows = []
    for schedule in wanted:
        old, spec = known.get(schedule.name), codec.encode(schedule)
        codec.check_limits(spec, f"schedule {schedule.name!r}", turn.max_job_size - 200)
        if old is not None and app is not None and old.app != app:
            origin = f"belongs to app {old.app!r}" if old.app else "was made at run time"
            raise RequestFailed(
                f"app {app!r} declares schedule {schedule.name!r}, which {origin}: "
                "remove it first, or choose another name",
                "conflict",
            )
        owner = app or (old and old.app)
        if old is None:
            rows.append((schedule.name, owner, False, _first_tick(turn, schedule), None, spec))
        elif (old.spec, old.app) != (spec, owner):
            stays = old.paused or _timing(read_schedule(old.spec)) == _timing(schedule)
            next_at = old.next_at if stays else _first_tick(turn, schedule)
            rows.append((schedule.name, owner, old.paused, next_at, None, spec))
    _save.run(turn.connection, rows)
    return len(rows)


def edit(turn: UnitOfWork, params: EditSchedule) -> None:
    fields: dict[str, Any] = codec.decode(_get(turn.connection, params.name).spec)
    for alternatives in (_TIMING, ("job", "workflow")):
        if params.changes.keys() & alternatives:
            fields = {name: value for name, value in fields.items() if name not in alternatives}
    if params.changes.keys() & {"every", "after_each"}:
        fields.pop("timezone", None)
    edited = codec.encode(fields | params.changes | {"name": params.name})
    put(turn, [rules.check(_SCHEDULE.read(edited, turn.max_job_size))])


def sync(turn: UnitOfWork, app: str, wanted: Sequence[Schedule]) -> Synced:
    own = turn.connection.scalars(sa.select(schedules.c.name).where(schedules.c.app == app))
    gone = set(own) - {schedule.name for schedule in wanted}
    _remove(turn, gone)
    return Synced(put(turn, wanted, app), len(gone))


def remove(turn: UnitOfWork, name: str) -> None:
    _remove(turn, {_get(turn.connection, name).name})


def set_paused(turn: UnitOfWork, name: str, is_paused: bool) -> None:
    """The ticks of a pause are not missed ones: they never fire."""
    if (row := _get(turn.connection, name)).paused != is_paused:
        next_at = None if is_paused else _first_tick(turn, read_schedule(row.spec))
        change = schedules.update().values(paused=is_paused, next_at=next_at)
        turn.connection.execute(change.where(schedules.c.name == name))
        ticking.hold_line(turn, name, is_paused)


def trigger(turn: UnitOfWork, name: str) -> list[str]:
    schedule = read_schedule(_get(turn.connection, name).spec)
    tick = round(turn.now, 3)
    while not (ids := ticking.fire(turn, [(schedule, tick)])):
        tick = round(tick + 0.001, 3)
    return ids


def backfill(turn: UnitOfWork, params: Backfill) -> list[str]:
    schedule = read_schedule(_get(turn.connection, params.name).spec)
    since, until = params.since.timestamp(), params.until.timestamp()
    if schedule.after_each is not None:
        raise RequestFailed("a schedule with after_each has no past ticks")
    if not 0 < since < until:
        raise RequestFailed("since must lie after 1970 and before until")
    found = list(
        itertools.islice(rules.ticks(schedule, since, min(until, turn.now)), MOST_TICKS + 1)
    )
    if len(found) > MOST_TICKS:
        raise RequestFailed(f"that range has more than {MOST_TICKS:,} ticks: backfill it in parts")
    return ticking.fire(turn, [(schedule, tick) for tick in found], in_line=True)


def status(connection: sa.Connection, name: str) -> ScheduleStatus:
    return _status(_get(connection, name))


def page(connection: sa.Connection, wanted: ListSchedules) -> SchedulePage:
    query = schedules.select().where(schedules.c.name > (wanted.cursor or ""))
    found: list[ScheduleStatus] = []
    size = 0
    for row in connection.execute(query.order_by(schedules.c.name).limit(wanted.limit + 1)).all():
        if len(found) == wanted.limit or size > 4 * MIB:
            return SchedulePage(found, found[-1].name)
        found.append(_status(row))
        size += len(row.spec)
    return SchedulePage(found, None)


def _get(connection: sa.Connection, name: str) -> Row:
    for row in each(connection, _by_name, [name]):
        return row
    known = connection.scalars(sa.select(schedules.c.name).limit(2000))
    raise JobNotFound(f"there is no schedule {name!r}{nearest(name, known)}")


def _status(row: Row) -> ScheduleStatus:
    last = row.last_tick
    spec = msgspec.structs.asdict(read_schedule(row.spec))
    return ScheduleStatus(
        *(row.name, row.app, row.paused, row.next_at and moment(row.next_at)),
        *(last and moment(last), last and tick_id(row.name, last)),
        mask(
            msgspec.to_builtins({name: value for name, value in spec.items() if value is not None})
        ),
    )


def _timing(schedule: Schedule) -> list[Any]:
    return [getattr(schedule, name) for name in (*_TIMING, "timezone")]


def _first_tick(turn: UnitOfWork, schedule: Schedule) -> float | None:
    if schedule.after_each is None:
        return turn.due(rules.next_tick(schedule, turn.now))
    return None if ticking.is_under_way(turn, schedule.name) else turn.due(turn.now)


def _remove(turn: UnitOfWork, names: set[str]) -> None:
    ticking.drop_lines(turn, names)
    each(turn.connection, schedules.delete().where(among(schedules.c.name)), names)
