"""Turns the ticks of schedules into jobs and runs. A tick's id is fixed, so it makes just one."""

import logging
from collections.abc import Sequence

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from broker_sched.model import codec, workflow
from broker_sched.model import schedule as rules
from broker_sched.model.control import PickJob
from broker_sched.model.schedule import ALLOW, QUEUE, REPLACE, SKIP, Schedule, tick_id
from broker_sched.model.states import Reason, State
from broker_sched.model.times import spell
from broker_sched.store import cancelling, release, runs
from broker_sched.store.release import Held
from broker_sched.store.schema import jobs, schedules, ticks
from broker_sched.store.schema import runs as run_rows
from broker_sched.store.sql import Bulk, Row, among, each, skip_existing
from broker_sched.store.turn import Turn

log = logging.getLogger("broker_sched.server")

read_schedule = msgspec.json.Decoder(Schedule).decode

Tick = tuple[Schedule, float]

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


def fire_due(turn: Turn, missed_before: float) -> None:
    """A tick before `missed_before` is one that no server was there for."""
    _fire_or_pause(turn, turn.connection.execute(_due, {"now": turn.now}).all(), missed_before)


def _fire_or_pause(turn: Turn, rows: Sequence[Row], missed_before: float) -> None:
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


def _fire_rows(turn: Turn, rows: Sequence[Row], missed_before: float) -> None:
    fired: list[Tick] = []
    moves = []
    for name, next_at, spec in rows:
        schedule = read_schedule(spec)
        missed, due, following = rules.catch_up(schedule, next_at, missed_before, turn.now)
        if missed:
            fire(turn, [(schedule, tick) for tick in missed], in_line=True)
        fired += [(schedule, tick) for tick in due]
        latest = max(missed + due, default=None)
        moves.append({"schedule": name, "following": turn.due(following), "latest": latest})
    if moves:
        turn.connection.execute(_move_on, moves)
    fire(turn, fired)


def fire(turn: Turn, wanted: Sequence[Tick], *, in_line: bool = False) -> list[str]:
    """Returns the ids that are new. Past ticks go `in_line`, or they would oust each other."""
    ids = [tick_id(schedule.name, tick) for schedule, tick in wanted]
    known = {
        found
        for table in (jobs, run_rows)
        for (found,) in each(turn.connection, sa.select(table.c.id).where(among(table.c.id)), ids)
    }
    careful = {schedule.name for schedule, _ in wanted if schedule.overlap != ALLOW}
    in_store = sa.select(ticks.c.schedule, ticks.c.tick).where(among(ticks.c.schedule))
    known.update(tick_id(*row) for row in each(turn.connection, in_store, careful))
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


def tick_ended(turn: Turn, name: str, tick: float) -> None:
    connection, its = turn.connection, ticks.c.schedule == name
    if not connection.execute(ticks.delete().where(its, ticks.c.tick == tick)).rowcount:
        return
    row = connection.execute(schedules.select().where(_named), {"schedule": name}).one()
    schedule = read_schedule(row.spec)
    first = ticks.select().where(its).order_by(ticks.c.is_started.desc(), ticks.c.tick).limit(1)
    if (following := connection.execute(first).first()) is None:
        if schedule.after_each is not None and not row.paused:
            values = {"following": turn.due(turn.now + schedule.after_each), "latest": None}
            connection.execute(_move_on, values | {"schedule": name})
    elif not following.is_started:
        connection.execute(
            ticks.update().where(its, ticks.c.tick == following.tick).values(is_started=True)
        )
        _start(turn, [(schedule, following.tick)])


def is_under_way(turn: Turn, name: str) -> bool:
    query = sa.select(ticks.c.tick).where(ticks.c.schedule == name).limit(1)
    return turn.connection.scalar(query) is not None


def _fire_with_care(turn: Turn, schedule: Schedule, tick: float, overlap: str) -> None:
    name, is_busy = schedule.name, is_under_way(turn, schedule.name)
    if is_busy and overlap == SKIP:
        _record_skip(turn, schedule, tick)
        return
    if is_busy and overlap == REPLACE:
        ousted = (
            ticks.delete()
            .where(ticks.c.schedule == name)
            .returning(ticks.c.tick, ticks.c.is_started)
        )
        for earlier, is_started in turn.connection.execute(ousted).all():
            if is_started:
                _cancel(turn, tick_id(name, earlier))
        is_busy = False
    _open.run(turn.connection, [(name, tick, not is_busy)])
    if not is_busy:
        _start(turn, [(schedule, tick)])


def _cancel(turn: Turn, its_id: str) -> None:
    if turn.connection.scalar(sa.select(run_rows.c.id).where(run_rows.c.id == its_id)):
        runs.cancel(turn, its_id)
    else:
        cancelling.cancel_job(turn, PickJob(its_id))


def _record_skip(turn: Turn, schedule: Schedule, tick: float) -> None:
    its_id = tick_id(schedule.name, tick)
    if schedule.workflow is None:
        release.write(turn, [_job(turn, schedule, tick)])
        release.end(turn, [its_id], State.SKIPPED, Reason.OVERLAP, "the tick before had not ended")
        return
    turn.connection.execute(
        run_rows.insert(),
        {"id": its_id, "name": schedule.workflow.name, "schedule": schedule.name, "tick": tick}
        | {"state": str(State.SKIPPED), "verdict": str(State.SKIPPED), "generation": 1}
        | {"open_steps": 0, "submitted_at": turn.now, "finished_at": turn.now}
        | {"meta": b"null", "params": b"{}"},
    )


def _start(turn: Turn, started: Sequence[Tick]) -> None:
    release.advance(turn, [_job(turn, *entry) for entry in started if entry[0].job])
    for schedule, tick in started:
        if schedule.workflow is not None:
            params = schedule.workflow.params | {rules.TICK_PARAM: spell(tick)}
            data = replace(schedule.workflow, id=tick_id(schedule.name, tick), params=params)
            runs.submit(turn, data, workflow.check(data), schedule.name, tick)


def _job(turn: Turn, schedule: Schedule, tick: float) -> Held:
    assert schedule.job is not None
    job = replace(schedule.job, id=tick_id(schedule.name, tick))
    return release.held(
        job, str(job.id), turn.now, schedule=schedule.name, tick=tick, body=codec.encode(job)
    )
