"""Turns the ticks of schedules into jobs and runs. A tick's id is fixed, so it makes just one."""

import collections
import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from broker_sched.engine import broadcasts, cancel
from broker_sched.engine.isolation import isolate
from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import preparing, runs
from broker_sched.hooks import subjects
from broker_sched.model import codec, transitions
from broker_sched.model.continuation import SCHEDULE, Continuation, Kind, subject
from broker_sched.model.outcome import failure
from broker_sched.model.schedule import (
    ALLOW,
    QUEUE,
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
from broker_sched.store.queries import jobs, schedules, set_aside, workers
from broker_sched.store.queries import runs as stored_runs
from broker_sched.store.queries.schedules import Advance, TickState, read_schedule
from broker_sched.store.rows import PendingJob
from broker_sched.store.sql import Row, chunks

log = logging.getLogger("broker_sched.server")

_SCHEDULES_AT_ONCE = 50
_MOST_CANCELLED = 20
_MISSED_AFTER = 60
"""A tick that is this many seconds late counts as missed, also while a server is running."""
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
    # The caller chose it before any outage of the database, or any jump of the clock.
    missed_before = min(max(missed_before, work.now - _MISSED_AFTER), work.now)
    due = schedules.due(work.connection, work.now, 2 * work.budget.slice_rows)
    for names in chunks(due, _SCHEDULES_AT_ONCE):
        locked = work.try_to_lock([subject(SCHEDULE, name) for name in names])
        ours = [name for name in names if subject(SCHEDULE, name) in locked]
        # Read only now, since another server may have fired one before it was locked.
        rows = schedules.get_many(work.connection, ours).values()
        still_due = [row for row in rows if row.next_at is not None and row.next_at <= work.now]
        isolate(
            work,
            still_due,
            lambda some: _fire_schedules(work, some, missed_before),
            lambda row, cause: set_schedule_aside(work, row.name, cause),
        )
        if work.budget.is_spent:
            return


def set_schedule_aside(work: UnitOfWork, name: str, cause: str) -> None:
    log.error("schedule %r cannot fire, and is paused: %s", name, cause)
    schedules.set_paused(work.connection, name, is_paused=True, next_at=None)
    set_aside.add(work.connection, subject(SCHEDULE, name), cause)


def fire_missed(work: UnitOfWork, continuation: Continuation) -> None:
    """Fires a schedule's missed ticks, oldest first, and then those that were due."""
    row = schedules.get_many(work.connection, [continuation.name]).get(continuation.name)
    if row is None or row.paused:
        return
    schedule = read_schedule(row.spec)
    missed, due = codec.decode(continuation.data)
    if missed:
        count = len(fire_some_past(work, schedule, missed)[1])
        work.todo.append(continuation.then(data=codec.encode([missed[count:], due])))
    else:
        fire(work, [Tick(schedule, at) for at in due])


def fire_some_past(
    work: UnitOfWork, schedule: Schedule, times: Sequence[float]
) -> tuple[list[str], Sequence[float]]:
    """Fires the first past ticks. Returns the ids of the new ones, and all the times it took."""
    is_simple = schedule.run_name is None and schedule.overlap == ALLOW
    fitting = work.budget.slice_bytes // len(codec.encode(schedule))
    taken = times[: max(min(work.budget.slice_rows // (1 if is_simple else 25), fitting), 1)]
    return fire(work, [Tick(schedule, at) for at in taken], are_past=True), taken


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


def tick_ended(work: UnitOfWork, continuation: Continuation) -> None:
    if schedules.remove_tick(work.connection, continuation.name, codec.decode(continuation.data)):
        continue_if_idle(work, continuation.name)


def set_held(work: UnitOfWork, name: str, is_held: bool) -> None:
    """Holds a schedule's queued ticks for a pause, or lets them go. A later backfill still runs."""
    if is_held:
        schedules.change_ticks(work.connection, name, old=TickState.QUEUED, new=TickState.HELD)
    else:
        schedules.change_ticks(work.connection, name, old=TickState.HELD, new=TickState.QUEUED)
    continue_if_idle(work, name)


def drop_all(work: UnitOfWork, names: Collection[str]) -> None:
    """Cancels the ticks of these schedules that wait, and forgets those that have started."""
    waiting = collections.defaultdict(list)
    for row in schedules.remove_all_ticks(work.connection, names):
        if row.state != TickState.STARTED:
            waiting[row.schedule].append(row.tick)
    work.todo += [
        Continuation(
            subject=subject(SCHEDULE, name), kind=Kind.CANCEL_TICKS, data=codec.encode(part)
        )
        for name, times in waiting.items()
        for part in chunks(times, _MOST_CANCELLED)
    ]


def cancel_ticks(work: UnitOfWork, continuation: Continuation) -> None:
    for at in codec.decode(continuation.data):
        _cancel(work, tick_id(continuation.name, at))


def is_running(work: UnitOfWork, name: str) -> bool:
    """Whether a tick of this schedule has started and not ended, if overlap matters to it."""
    return schedules.first_tick(work.connection, name, TickState.STARTED) is not None


def _fire_schedules(work: UnitOfWork, rows: Sequence[Row], missed_before: float) -> None:
    due_ticks: list[Tick] = []
    advances = []
    for row in rows:
        schedule = read_schedule(row.spec)
        missed, due, next_at = catch_up(schedule, row.next_at, missed_before, work.now)
        if missed:
            its_subject, data = subject(SCHEDULE, row.name), codec.encode([missed, due])
            work.todo.append(
                Continuation(subject=its_subject, kind=Kind.FIRE_MISSED_TICKS, data=data)
            )
        else:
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
    elif overlap == QUEUE and (running is not None or _first_queued(work, name) is not None):
        schedules.add_tick(work.connection, name, tick.at, TickState.QUEUED)
        _record_unstarted(work, tick, State.WAITING)
        if running is None:
            continue_if_idle(work, name)
    else:
        if running is not None:
            schedules.remove_tick(work.connection, name, running)
            _cancel(work, tick_id(name, running))
        schedules.add_tick(work.connection, name, tick.at, TickState.STARTED)
        _start(work, [tick])


def continue_if_idle(work: UnitOfWork, name: str) -> None:
    """Starts the next queued tick, or the delay of `after_each`, unless a tick is running."""
    if is_running(work, name):
        return
    row = schedules.get(work.connection, name)
    schedule = read_schedule(row.spec)
    queued = _first_queued(work, name)
    if queued is not None and _has_stopped_waiting(work, tick_id(name, queued)):
        # It was cancelled, and the news of that may be stored for later.
        runs.note_tick_ended(work, name, queued)
    elif queued is not None:
        # The tick is built anew, since the schedule may have been edited while it waited.
        schedules.start_queued_tick(work.connection, name, queued)
        _start(work, [Tick(schedule, queued)])
    elif schedule.after_each is not None and not row.paused and row.next_at is None:
        next_at = work.wake_clock_at(work.now + schedule.after_each)
        schedules.advance(work.connection, [Advance(name, next_at)])


def _first_queued(work: UnitOfWork, name: str) -> float | None:
    return schedules.first_tick(work.connection, name, TickState.QUEUED)


def _has_stopped_waiting(work: UnitOfWork, its_id: str) -> bool:
    row = stored_runs.find(work.connection, its_id) or jobs.find(work.connection, PickJob(its_id))
    return row is not None and row.state != State.WAITING


def _cancel(work: UnitOfWork, its_id: str) -> None:
    if stored_runs.existing(work.connection, [its_id]):
        cancel.cancel_run(work, its_id)
    else:
        cancel.cancel_job(work, PickJob(its_id))


def _record_unstarted(work: UnitOfWork, tick: Tick, state: State) -> None:
    """Gives a skipped or waiting tick its job or run, which can be awaited or cancelled."""
    is_skipped = state is State.SKIPPED
    if tick.schedule.run_name is not None:
        stored_runs.insert(
            work.connection,
            id=tick.id,
            name=tick.schedule.run_name,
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
    started = [_job_of(work, tick) for tick in ticks if tick.schedule.run_name is None]
    if work.plugins.watch("before_tick"):
        for job in started:
            job.traceparent = _traceparent_from_plugins(work, job)
    apply(work, transitions.ADMIT, started)
    for tick in ticks:
        if (template := tick.schedule.workflow) is not None:
            params = template.params | {TICK_PARAM: iso_time(tick.at)}
            data = replace(template, id=tick.id, params=params)
            runs.submit(work, preparing.plan(data), schedule=tick.schedule.name, tick=tick.at)
            work.budget.spend(len(data.steps))
        elif tick.schedule.broadcast:
            _broadcast(work, tick)


def _broadcast(work: UnitOfWork, tick: Tick) -> None:
    assert tick.schedule.job is not None
    job = replace(tick.schedule.job, id=tick.id)
    plan = broadcasts.plan(job, workers.live(work.connection, work.now))
    runs.submit(work, plan, schedule=tick.schedule.name, tick=tick.at)
    work.budget.spend(len(plan.data.steps))
    if not plan.slices:
        runs.end(work, stored_runs.get(work.connection, tick.id), State.SKIPPED)


def _job_of(work: UnitOfWork, tick: Tick) -> PendingJob:
    assert tick.schedule.job is not None
    job_id = tick.id
    job = replace(tick.schedule.job, id=job_id)
    return PendingJob.of(
        job, job_id, work.now, schedule=tick.schedule.name, tick=tick.at, body=codec.encode(job)
    )


def _traceparent_from_plugins(work: UnitOfWork, job: PendingJob) -> str | None:
    subject = subjects.Tick(
        id=job.id,
        schedule=str(job.schedule),
        task=job.task,
        queue=job.queue,
        exchange=work.names.route,
    )
    work.plugins.tell("before_tick", subject)
    return read_traceparent(subject.traceparent)
