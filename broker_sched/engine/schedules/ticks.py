"""Turns the ticks of schedules into jobs and runs. A tick's id is fixed, so it makes just one."""

import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from broker_sched.engine import cancel
from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import runs
from broker_sched.hooks import subjects
from broker_sched.model import codec, transitions, workflow
from broker_sched.model.outcome import failure
from broker_sched.model.schedule import (
    ALLOW,
    QUEUE,
    REPLACE,
    SKIP,
    TICK_PARAM,
    Schedule,
    catch_up,
    tick_id,
)
from broker_sched.model.states import Reason, State
from broker_sched.model.times import iso_time
from broker_sched.protocol.headers import read_traceparent
from broker_sched.protocol.requests import PickJob
from broker_sched.store.queries import jobs, schedules
from broker_sched.store.queries import runs as stored_runs
from broker_sched.store.queries.schedules import Advance, TickState, read_schedule
from broker_sched.store.rows import PendingJob
from broker_sched.store.sql import DATABASE_FAULTS, Row, cause_of

log = logging.getLogger("broker_sched.server")

_MOST_SCHEDULES = 1000
_OVERLAPPED = failure(Reason.OVERLAP, "the tick before had not ended")


class Tick(NamedTuple):
    schedule: Schedule
    at: float

    @property
    def id(self) -> str:
        """The id of the tick's job or run."""
        return tick_id(self.schedule.name, self.at)


def fire_due(work: UnitOfWork, missed_before: float) -> None:
    """Fires the schedules that are due. No server was there for a tick before `missed_before`."""
    _fire_or_pause(work, schedules.due(work.connection, work.now, _MOST_SCHEDULES), missed_before)


def fire(work: UnitOfWork, ticks: Sequence[Tick], *, are_past: bool = False) -> list[str]:
    """Fires the ticks that have not fired before, and returns their ids.

    Where overlap matters, past ticks run one after another, or each would skip or replace the last.
    """
    ids = [tick.id for tick in ticks]
    known = {job.id for job in jobs.get(work.connection, ids)}
    known |= stored_runs.existing(work.connection, ids)
    new = [tick for tick, its_id in zip(ticks, ids, strict=True) if its_id not in known]
    independent = []
    for tick in new:
        schedule = tick.schedule
        if schedule.overlap == ALLOW and schedule.after_each is None:
            independent.append(tick)
        elif are_past or schedule.after_each is not None:
            _fire_by_overlap_rule(work, tick, QUEUE)
        else:
            _fire_by_overlap_rule(work, tick, schedule.overlap)
    _start(work, independent)
    return [its_id for its_id in ids if its_id not in known]


def tick_ended(work: UnitOfWork, name: str, at: float) -> None:
    if schedules.remove_tick(work.connection, name, at):
        _continue_if_idle(work, name)


def set_held(work: UnitOfWork, name: str, is_held: bool) -> None:
    """Holds a schedule's queued ticks for a pause, or lets them go. A later backfill still runs."""
    if is_held:
        schedules.change_ticks(work.connection, name, old=TickState.QUEUED, new=TickState.HELD)
    else:
        schedules.change_ticks(work.connection, name, old=TickState.HELD, new=TickState.QUEUED)
    _continue_if_idle(work, name)


def drop_all(work: UnitOfWork, names: Collection[str]) -> None:
    """Cancels the ticks of these schedules that wait, and forgets those that have started."""
    for row in schedules.remove_all_ticks(work.connection, names):
        if row.state != TickState.STARTED:
            _cancel(work, tick_id(row.schedule, row.tick))


def is_running(work: UnitOfWork, name: str) -> bool:
    """Whether a tick of this schedule has started and not ended, if overlap matters to it."""
    return schedules.first_tick(work.connection, name, TickState.STARTED) is not None


def _fire_or_pause(work: UnitOfWork, rows: Sequence[Row], missed_before: float) -> None:
    """Finds a schedule that cannot fire by halving, and pauses it so that it stops no other."""
    try:
        with work.savepoint():
            _fire_schedules(work, rows, missed_before)
    except DATABASE_FAULTS:
        raise
    except Exception as error:
        if len(rows) == 1:
            log.error("schedule %r cannot fire, and is paused: %s", rows[0].name, cause_of(error))
            schedules.set_paused(work.connection, rows[0].name, is_paused=True, next_at=None)
        else:
            middle = len(rows) // 2
            _fire_or_pause(work, rows[:middle], missed_before)
            _fire_or_pause(work, rows[middle:], missed_before)


def _fire_schedules(work: UnitOfWork, rows: Sequence[Row], missed_before: float) -> None:
    due_ticks: list[Tick] = []
    advances = []
    for row in rows:
        schedule = read_schedule(row.spec)
        missed, due, next_at = catch_up(schedule, row.next_at, missed_before, work.now)
        if missed:
            fire(work, [Tick(schedule, at) for at in missed], are_past=True)
        due_ticks += [Tick(schedule, at) for at in due]
        if next_at is not None:
            work.wake_clock_at(next_at)
        advances.append(Advance(row.name, next_at, last_tick=max(missed + due, default=None)))
    work.tick_delays += [work.now - tick.at for tick in due_ticks]
    schedules.advance(work.connection, advances)
    fire(work, due_ticks)


def _fire_by_overlap_rule(work: UnitOfWork, tick: Tick, overlap: str) -> None:
    name = tick.schedule.name
    running = schedules.first_tick(work.connection, name, TickState.STARTED)
    if running is not None and overlap == SKIP:
        _record_unstarted(work, tick, State.SKIPPED)
    elif running is not None and overlap != REPLACE:
        schedules.add_tick(work.connection, name, tick.at, TickState.QUEUED)
        _record_unstarted(work, tick, State.WAITING)
    else:
        if running is not None:
            schedules.remove_tick(work.connection, name, running)
            _cancel(work, tick_id(name, running))
        schedules.add_tick(work.connection, name, tick.at, TickState.STARTED)
        _start(work, [tick])


def _continue_if_idle(work: UnitOfWork, name: str) -> None:
    """Starts the next queued tick, or the delay of `after_each`, unless a tick is running."""
    if is_running(work, name):
        return
    row = schedules.get(work.connection, name)
    schedule = read_schedule(row.spec)
    queued = schedules.first_tick(work.connection, name, TickState.QUEUED)
    if queued is not None:
        # The tick is built anew, since the schedule may have been edited while it waited.
        schedules.start_queued_tick(work.connection, name, queued)
        _start(work, [Tick(schedule, queued)])
    elif schedule.after_each is not None and not row.paused and row.next_at is None:
        next_at = work.wake_clock_at(work.now + schedule.after_each)
        schedules.advance(work.connection, [Advance(name, next_at)])


def _cancel(work: UnitOfWork, its_id: str) -> None:
    if stored_runs.existing(work.connection, [its_id]):
        cancel.cancel_run(work, its_id)
    else:
        cancel.cancel_job(work, PickJob(its_id))


def _record_unstarted(work: UnitOfWork, tick: Tick, state: State) -> None:
    """Gives a skipped or waiting tick its job or run, which can be awaited or cancelled."""
    is_skipped = state is State.SKIPPED
    if tick.schedule.workflow is not None:
        stored_runs.insert(
            work.connection,
            id=tick.id,
            name=tick.schedule.workflow.name,
            schedule=tick.schedule.name,
            tick=tick.at,
            state=str(state),
            verdict=str(state),
            generation=1,
            open_steps=0,
            submitted_at=work.now,
            finished_at=work.now if is_skipped else None,
            meta=b"null",
            params=b"{}",
        )
    elif is_skipped:
        apply(work, transitions.SKIP, [_job_of(work, tick)], _OVERLAPPED)
    else:
        apply(work, transitions.HOLD, [_job_of(work, tick)])


def _start(work: UnitOfWork, ticks: Sequence[Tick]) -> None:
    started = [_job_of(work, tick) for tick in ticks if tick.schedule.job is not None]
    if work.plugins.watch("before_tick"):
        for job in started:
            job.traceparent = _traceparent_from_plugins(work, job)
    apply(work, transitions.ADMIT, started)
    for tick in ticks:
        if (template := tick.schedule.workflow) is not None:
            params = template.params | {TICK_PARAM: iso_time(tick.at)}
            data = replace(template, id=tick.id, params=params)
            runs.submit(work, data, workflow.check(data), schedule=tick.schedule.name, tick=tick.at)


def _job_of(work: UnitOfWork, tick: Tick) -> PendingJob:
    assert tick.schedule.job is not None
    job_id = tick.id
    job = replace(tick.schedule.job, id=job_id)
    return PendingJob.of(
        job, job_id, work.now, schedule=tick.schedule.name, tick=tick.at, body=codec.encode(job)
    )


def _traceparent_from_plugins(work: UnitOfWork, job: PendingJob) -> str | None:
    subject = subjects.Tick(id=job.id, schedule=str(job.schedule), task=job.task, queue=job.queue)
    work.plugins.tell("before_tick", subject)
    return read_traceparent(subject.traceparent)
