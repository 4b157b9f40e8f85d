"""Creates, changes and removes schedules, and fires their ticks on request."""

import contextlib
import itertools
from collections.abc import Collection, Sequence
from typing import Any

from broker_sched.engine.schedules import ticks
from broker_sched.engine.schedules.ticks import Tick
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model import codec
from broker_sched.model import schedule as rules
from broker_sched.model.continuation import SCHEDULE, subject
from broker_sched.model.errors import RequestFailed
from broker_sched.model.schedule import MOST_TICKS, TIMINGS, Schedule
from broker_sched.protocol.requests import Backfill, EditSchedule
from broker_sched.store.queries import schedules, set_aside, stuck
from broker_sched.store.queries.schedules import Advance, ScheduleRow, read_schedule
from broker_sched.store.sql import Connection, Row

_SCHEDULE = codec.Reader(Schedule, "schedule")
_ROOM_FOR_TICK_ID = 200
_MARGIN = 5


def put(work: UnitOfWork, wanted: Sequence[Schedule], app: str | None = None) -> int:
    """Adds or replaces schedules, and returns how many changed.

    A pause stays, and so does the next tick unless the timing has changed.
    """
    stored = schedules.get_many(work.connection, [schedule.name for schedule in wanted])
    rows = []
    for schedule in wanted:
        old, spec = stored.get(schedule.name), codec.encode(schedule)
        codec.check_limits(
            spec, f"schedule {schedule.name!r}", work.max_job_size - _ROOM_FOR_TICK_ID
        )
        if old is None:
            next_at = _first_tick(work, schedule)
            rows.append(ScheduleRow(name=schedule.name, app=app, next_at=next_at, spec=spec))
            continue
        _check_owner(old, app)
        if old.spec != spec:
            keeps_next_tick = old.paused or _timing(read_schedule(old.spec)) == _timing(schedule)
            next_at = old.next_at if keeps_next_tick else _first_tick(work, schedule)
            rows.append(ScheduleRow(name=schedule.name, app=old.app, next_at=next_at, spec=spec))
    schedules.save(work.connection, rows)
    return len(rows)


def edit(work: UnitOfWork, params: EditSchedule) -> None:
    """Changes some fields. Setting one of several alternatives clears the others."""
    fields: dict[str, Any] = codec.decode(schedules.get(work.connection, params.name).spec)
    for alternatives in (TIMINGS, ("job", "workflow")):
        if params.changes.keys() & alternatives:
            fields = {name: value for name, value in fields.items() if name not in alternatives}
    if "workflow" in params.changes:
        fields.pop("broadcast", None)
    if params.changes.keys() & {"every", "after_each"}:
        fields.pop("timezone", None)
        fields.pop("dialect", None)
    edited = codec.encode(fields | params.changes | {"name": params.name})
    put(work, [rules.check(_SCHEDULE.read(edited, work.max_job_size))])


def outdated(connection: Connection, app: str, wanted: Sequence[Schedule]) -> list[str]:
    """The names of an app's stored schedules that it no longer declares.

    It raises if the app declares one that is not its own, so that a sync then changes nothing.
    """
    names = {schedule.name for schedule in wanted}
    for row in schedules.owners(connection, names):
        _check_owner(row, app)
    return sorted(schedules.names_of_app(connection, app) - names)


def remove(work: UnitOfWork, name: str) -> None:
    schedules.get(work.connection, name)  # Raises for an unknown name.
    remove_all(work, [name])


def set_paused(work: UnitOfWork, name: str, is_paused: bool) -> None:
    """Pauses or resumes a schedule. The ticks of a pause do not count as missed: none fires."""
    row = schedules.get(work.connection, name)
    if not is_paused:
        set_aside.remove(work.connection, subject(SCHEDULE, name))
    if row.paused != is_paused:
        next_at = None if is_paused else _first_tick(work, read_schedule(row.spec))
        schedules.set_paused(work.connection, name, is_paused, next_at)
        ticks.set_held(work, name, is_paused)


def trigger(work: UnitOfWork, name: str) -> list[str]:
    """Fires a tick now. If that millisecond has a tick already, it takes the next free one."""
    schedule = read_schedule(schedules.get(work.connection, name).spec)
    at = round(work.now, 3)
    while not (ids := ticks.fire(work, [Tick(schedule, at)])):
        at = round(at + 0.001, 3)
    return ids


def past_ticks(schedule: Schedule, params: Backfill, now: float) -> list[float]:
    """The times that a backfill covers. It may take seconds, and needs no store."""
    since, until = params.since.timestamp(), params.until.timestamp()
    if schedule.after_each is not None:
        raise RequestFailed("a schedule with after_each has no past ticks")
    if not 0 < since < until:
        raise RequestFailed("since must lie after 1970 and before until")
    in_range = rules.ticks(schedule, since, min(until, now))
    times = list(itertools.islice(in_range, MOST_TICKS + 1))
    if len(times) > MOST_TICKS:
        raise RequestFailed(f"that range has more than {MOST_TICKS:,} ticks: backfill it in parts")
    return times


def backfill(work: UnitOfWork, name: str, times: Sequence[float]) -> tuple[list[str], int]:
    """Fires the first of these ticks. Returns the ids of the new ones, and how many it took."""
    schedule = read_schedule(schedules.get(work.connection, name).spec)
    ids, taken = ticks.fire_some_past(work, schedule, times)
    return ids, len(taken)


def restart(work: UnitOfWork, name: str) -> None:
    """Gives a next time to a schedule that has none."""
    next_at = _first_tick(work, read_schedule(schedules.get(work.connection, name).spec))
    schedules.advance(work.connection, [Advance(name, next_at)])


def pull_back(work: UnitOfWork, row: Row, margin: float) -> bool:
    """Corrects a next time that is later than the schedule allows. Returns whether it was."""
    schedule = read_schedule(row.spec)
    if schedule.after_each is not None:
        latest = work.now + schedule.after_each
        is_too_late = row.next_at > latest + margin
    else:
        latest = rules.next_tick(schedule, work.now)
        is_too_late = row.next_at > rules.next_tick(schedule, work.now + margin)
    if is_too_late:
        schedules.advance(work.connection, [Advance(row.name, work.wake_clock_at(latest))])
    return bool(is_too_late)


def realign(work: UnitOfWork, after_name: str) -> tuple[list[Advance], str | None]:
    """Moves the next times that release 0.1 computed from a cron expression that it misread.

    It handles a page of schedules. It returns the moves, and where the next page begins.
    """
    rows = stuck.schedules_due_after(work.connection, -1, after_name)
    moves = []
    for row in rows:
        with contextlib.suppress(ValueError):  # The clock sets a faulty schedule aside.
            schedule = read_schedule(row.spec)
            if schedule.cron is not None and rules.cron_of(schedule).was_misread:
                # With a margin, since another server may just have fired the last tick.
                is_tick = rules.next_tick(schedule, row.next_at - 1) == row.next_at
                if not is_tick or row.next_at > rules.next_tick(schedule, work.now + _MARGIN):
                    next_at = rules.next_tick(schedule, min(row.next_at, work.now))
                    moves.append(Advance(row.name, work.wake_clock_at(next_at)))
    schedules.advance(work.connection, moves)
    return moves, rows[-1].name if rows else None


def _check_owner(stored: Row, app: str | None) -> None:
    """An app may replace only its own schedules. An operator may replace any."""
    if app is not None and stored.app != app:
        origin = f"belongs to app {stored.app!r}" if stored.app else "was made at run time"
        raise RequestFailed(
            f"app {app!r} declares schedule {stored.name!r}, which {origin}: "
            "remove it first, or choose another name",
            "conflict",
        )


def _timing(schedule: Schedule) -> list[Any]:
    return [getattr(schedule, name) for name in (*TIMINGS, "timezone", "dialect")]


def _first_tick(work: UnitOfWork, schedule: Schedule) -> float | None:
    """When a new or resumed schedule fires. None while `after_each` waits for a tick to end."""
    if schedule.after_each is None:
        return work.wake_clock_at(rules.next_tick(schedule, work.now))
    return None if ticks.is_running(work, schedule.name) else work.wake_clock_at(work.now)


def remove_all(work: UnitOfWork, names: Collection[str]) -> None:
    ticks.drop_all(work, names)
    schedules.remove(work.connection, names)
    set_aside.remove(work.connection, *(subject(SCHEDULE, name) for name in names))
