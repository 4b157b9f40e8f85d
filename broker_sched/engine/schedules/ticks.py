"""Turns the ticks of schedules into jobs and runs. A tick's id is fixed, so it makes just one."""

import logging
from collections.abc import Sequence

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from broker_sched.engine import cancel as cancelling
from broker_sched.engine import release
from broker_sched.engine.release import PendingJob
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import runs
from broker_sched.model import codec, workflow
from broker_sched.model import schedule as rules
from broker_sched.model.schedule import ALLOW, QUEUE, REPLACE, SKIP, Schedule, tick_id
from broker_sched.model.states import Reason, State
from broker_sched.model.times import spell
from broker_sched.protocol.requests import PickJob
from broker_sched.store.schema import jobs, schedules, ticks
from broker_sched.store.schema import runs as run_rows
from broker_sched.store.sql import Bulk, Row, among, each, skip_existing

log = logging.getLogger("broker_sched.server")

read_schedule = msgspec.json.Decoder(Schedule).decode

Tick = tuple[Schedule, float]

_STARTED, _QUEUED, _HELD = "started", "queued", "held"
_CHUNK = 1000
_due = sa.select(schedules.c.name, schedules.c.next_at, schedules.c.spec)
_due = (
    _due.where(schedules.c.next_at <= sa.bindparam("now"))
    .order_by(schedules.c.next_at)
    .limit(_CHUNK)
)
_named = schedules.c.name == sa.bindparam("schedule")
_move_on = (
    schedules.update()
    .where(_named)
    .values(
        next_at=sa.bindparam("following"),
        last_tick=sa.func.coalesce(sa.bindparam("latest", type_=sa.Double), schedules.c.last_tick),
    )
)
_open = Bulk(ticks, on_conflict=skip_existing)


def fire_due(turn: UnitOfWork, missed_before: float) -> None:
    """A tick before `missed_before` is one that no server was there for."""
    _fire_or_pause(turn, turn.connection.execute(_due, {"now": turn.now}).all(), missed_before)


def _fire_or_pause(turn: UnitOfWork, rows: Sequence[Row], missed_before: float) -> None:
    """A schedule that cannot fire must not stop the others, nor the clock."""
    try:
        with turn.undone_on_error():
            _fire_rows(turn, rows, missed_before)
    except (sa.exc.OperationalError, sa.exc.InterfaceError):
        raise  # The database's fault.
    except Exception as error:
        if len(rows) > 1:
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
                _fire_or_pause(turn, half, missed_before)
            return
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        log.error("schedule %r cannot fire, and is paused: %s", rows[0].name, cause)
        pause = schedules.update().where(_named).values(paused=True, next_at=None)
        turn.connection.execute(pause, {"schedule": rows[0].name})


def _fire_rows(turn: UnitOfWork, rows: Sequence[Row], missed_before: float) -> None:
    fired: list[Tick] = []
    moves = []
    for name, next_at, spec in rows:
        schedule = read_schedule(spec)
        missed, due, following = rules.catch_up(schedule, next_at, missed_before, turn.now)
        if missed:
            fire(turn, [(schedule, tick) for tick in missed], in_line=True)
        turn.lateness += (turn.now - tick for tick in due)
        fired += [(schedule, tick) for tick in due]
        latest = max(missed + due, default=None)
        moves.append({"schedule": name, "following": turn.due(following), "latest": latest})
    if moves:
        turn.connection.execute(_move_on, moves)
    fire(turn, fired)


def fire(turn: UnitOfWork, wanted: Sequence[Tick], *, in_line: bool = False) -> list[str]:
    """Returns the ids that are new. Past ticks go `in_line`, or they would oust each other."""
    ids = [tick_id(schedule.name, tick) for schedule, tick in wanted]
    known = {
        found
        for table in (jobs, run_rows)
        for (found,) in each(turn.connection, sa.select(table.c.id).where(among(table.c.id)), ids)
    }
    unhindered = []
    for (schedule, tick), its_id in zip(wanted, ids, strict=True):
        if its_id in known:
            continue
        if schedule.overlap == ALLOW and schedule.after_each is None:
            unhindered.append((schedule, tick))
        else:
            is_queued = in_line or schedule.after_each is not None
            _fire_with_care(turn, schedule, tick, QUEUE if is_queued else schedule.overlap)
    _start(turn, unhindered)
    return [its_id for its_id in ids if its_id not in known]


def tick_ended(turn: UnitOfWork, name: str, tick: float) -> None:
    this = ticks.c.schedule == name, ticks.c.tick == tick
    if turn.connection.execute(ticks.delete().where(*this)).rowcount:
        go_on(turn, name)


def go_on(turn: UnitOfWork, name: str) -> None:
    """Starts what waits for the schedule's last tick to end, if that has."""
    if is_under_way(turn, name):
        return
    row = turn.connection.execute(schedules.select().where(_named), {"schedule": name}).one()
    schedule = read_schedule(row.spec)
    if (tick := _first(turn, name, _QUEUED)) is not None:
        this = ticks.c.schedule == name, ticks.c.tick == tick
        turn.connection.execute(ticks.update().where(*this).values(state=_STARTED))
        for table in (jobs, run_rows):  # The schedule may have been edited since.
            turn.connection.execute(table.delete().where(table.c.id == tick_id(name, tick)))
        _start(turn, [(schedule, tick)])
    elif schedule.after_each is not None and not row.paused and row.next_at is None:
        values = {"following": turn.due(turn.now + schedule.after_each), "latest": None}
        turn.connection.execute(_move_on, values | {"schedule": name})


def hold_line(turn: UnitOfWork, name: str, is_paused: bool) -> None:
    """A pause holds the ticks that are in line. A backfill during the pause still runs."""
    before, after = (_QUEUED, _HELD) if is_paused else (_HELD, _QUEUED)
    those = ticks.c.schedule == name, ticks.c.state == before
    turn.connection.execute(ticks.update().where(*those).values(state=after))
    go_on(turn, name)


def drop_lines(turn: UnitOfWork, names: set[str]) -> None:
    """Cancels the ticks that are in line, and forgets those under way."""
    dropped = ticks.delete().where(among(ticks.c.schedule)).returning(*ticks.c)
    for name, tick, state in each(turn.connection, dropped, names):
        if state != _STARTED:
            _cancel(turn, tick_id(name, tick))


def is_under_way(turn: UnitOfWork, name: str) -> bool:
    return _first(turn, name, _STARTED) is not None


def _first(turn: UnitOfWork, name: str, state: str) -> float | None:
    query = sa.select(sa.func.min(ticks.c.tick)).where(
        ticks.c.schedule == name, ticks.c.state == state
    )
    first: float | None = turn.connection.scalar(query)
    return first


def _fire_with_care(turn: UnitOfWork, schedule: Schedule, tick: float, overlap: str) -> None:
    name = schedule.name
    running = _first(turn, name, _STARTED)
    if running is not None and overlap == SKIP:
        _record(turn, schedule, tick, State.SKIPPED)
        return
    if running is not None and overlap == REPLACE:
        turn.connection.execute(
            ticks.delete().where(ticks.c.schedule == name, ticks.c.tick == running)
        )
        _cancel(turn, tick_id(name, running))
        running = None
    _open.run(turn.connection, [(name, tick, _STARTED if running is None else _QUEUED)])
    if running is None:
        _start(turn, [(schedule, tick)])
    else:
        _record(turn, schedule, tick, State.WAITING)


def _cancel(turn: UnitOfWork, its_id: str) -> None:
    if turn.connection.scalar(sa.select(run_rows.c.id).where(run_rows.c.id == its_id)):
        runs.cancel(turn, its_id)
    else:
        cancelling.cancel_job(turn, PickJob(its_id))


def _record(turn: UnitOfWork, schedule: Schedule, tick: float, state: State) -> None:
    """A tick that does not start now has a record too, which can be awaited or cancelled."""
    its_id, is_skipped = tick_id(schedule.name, tick), state is State.SKIPPED
    if schedule.workflow is None:
        release.write(turn, [_job(turn, schedule, tick)])
        if is_skipped:
            release.end(turn, [its_id], state, Reason.OVERLAP, "the tick before had not ended")
        return
    turn.connection.execute(
        run_rows.insert(),
        {"id": its_id, "name": schedule.workflow.name, "schedule": schedule.name, "tick": tick}
        | {"state": str(state), "verdict": str(state), "generation": 1, "open_steps": 0}
        | {"submitted_at": turn.now, "finished_at": turn.now if is_skipped else None}
        | {"meta": b"null", "params": b"{}"},
    )


def _start(turn: UnitOfWork, started: Sequence[Tick]) -> None:
    rows = [_job(turn, *entry) for entry in started if entry[0].job]
    if turn.spans is not None:
        for row in rows:
            row.traceparent = turn.spans.tick(str(row.schedule), row.queue, row.id, row.task)
    release.advance(turn, rows)
    for schedule, tick in started:
        if schedule.workflow is not None:
            params = schedule.workflow.params | {rules.TICK_PARAM: spell(tick)}
            data = replace(schedule.workflow, id=tick_id(schedule.name, tick), params=params)
            runs.submit(turn, data, workflow.check(data), schedule.name, tick)


def _job(turn: UnitOfWork, schedule: Schedule, tick: float) -> PendingJob:
    assert schedule.job is not None
    job = replace(schedule.job, id=tick_id(schedule.name, tick))
    return release.held(
        job, str(job.id), turn.now, schedule=schedule.name, tick=tick, body=codec.encode(job)
    )
