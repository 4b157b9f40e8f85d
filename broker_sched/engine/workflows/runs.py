"""The life of a run: it starts, the end of each job moves it on, it ends, and it may be resumed."""

import collections
import itertools
from collections.abc import Iterable
from typing import Any

from broker_sched.engine.unit_of_work import UnitOfWork, concurrent
from broker_sched.engine.workflows import fan_outs, steps
from broker_sched.engine.workflows.preparing import Plan
from broker_sched.hooks.subjects import Run
from broker_sched.model import codec
from broker_sched.model.continuation import RUN, SCHEDULE, Continuation, Kind, of_run, subject
from broker_sched.model.errors import RequestFailed
from broker_sched.model.job import new_id
from broker_sched.model.states import State
from broker_sched.model.times import moment
from broker_sched.model.workflow import job_id
from broker_sched.protocol.headers import read_traceparent
from broker_sched.store.queries import continuations, jobs, runs, schedules
from broker_sched.store.queries import steps as stored_steps
from broker_sched.store.queries.steps import FanOut
from broker_sched.store.sql import Connection, Row


@concurrent
def submit(
    work: UnitOfWork,
    plan: Plan,
    *,
    schedule: str | None = None,
    tick: float | None = None,
    traceparent: str | None = None,
) -> str:
    """Starts a run and returns its id. If a run has the same id or key, it returns that one's."""
    data = plan.data
    connection, run_id = work.connection, data.id or new_id()
    if earlier := runs.find_same(connection, run_id, data.name, data.key):
        return earlier
    if data.id is not None:
        if continuations.is_any_left(connection, subject(RUN, run_id)):
            raise RequestFailed(f"an old run {run_id!r} is being removed; try again", "unavailable")
        # After a restore a tick fires again, and takes over the rows that its first firing made.
        if schedule is None:
            first_names = itertools.islice(data.steps, work.budget.slice_rows)
            refuse_taken_ids(connection, run_id, first_names)
    runs.insert(
        connection,
        id=run_id,
        name=data.name,
        key=data.key,
        schedule=schedule,
        tick=tick,
        state=str(State.RUNNING),
        verdict=str(State.SUCCEEDED),
        generation=1,
        open_steps=len(data.steps),
        unprepared=len(plan.slices),
        submitted_at=work.now,
        meta=codec.encode(data.meta),
        params=codec.encode(data.params),
        forbids_resume=not data.resumable,
        **_trace_columns(work, run_id, data.name, schedule, traceparent),
    )
    work.todo += [
        Continuation(subject=subject(RUN, run_id), kind=Kind.STORE_STEPS, generation=1, data=part)
        for part in plan.slices
    ]
    return run_id


def refuse_taken_ids(connection: Connection, run_id: str, names: Iterable[str]) -> None:
    """Raises if a job has the id that one of these steps of a new run needs."""
    taken = jobs.get(connection, [job_id(run_id, name) for name in names])
    if taken and runs.find(connection, run_id) is None:
        raise RequestFailed(f"a job has the id {taken[0].id!r}, which this run needs", "conflict")


def jobs_ended(work: UnitOfWork, run: Row, continuation: Continuation) -> None:
    """Moves a run on after some of its jobs have ended. Each comes here once in a generation."""
    ended = steps.read_ended_jobs(continuation.data)
    items_by_step = collections.Counter(job.step for job in ended if job.item is not None)
    for name, count in items_by_step.items():
        fan_outs.items_ended(work, run, FanOut(run.id, name), count)

    ended_steps = [job for job in ended if job.item is None]
    if not ended_steps:
        return
    steps.tell_children(work, run, of_run(Kind.TELL_CHILDREN, run, data=codec.encode(ended_steps)))
    went_well = all(job.state in (State.SUCCEEDED, State.SKIPPED) for job in ended_steps)
    verdict = State(run.verdict) if went_well else State.FAILED
    open_steps = run.open_steps - len(ended_steps)
    runs.update(work.connection, run.id, open_steps=open_steps, verdict=str(verdict))
    if not open_steps:
        end(work, run, verdict)


def begin(work: UnitOfWork, run: Row, continuation: Continuation) -> None:
    """Starts the first steps of a run whose steps are all written."""
    if run.open_steps:
        steps.find_ready(work, run, continuation)
    else:  # It was resumed, but every step had succeeded.
        end(work, run, State(run.verdict))


def end(work: UnitOfWork, run: Row, state: State) -> None:
    runs.update(work.connection, run.id, state=str(state), finished_at=work.now)
    work.finished_ids.append(run.id)
    work.runs_to_close.append(run.id)
    work.ended_runs.append(runs.get(work.connection, run.id))
    if run.schedule is not None:
        note_tick_ended(work, run.schedule, run.tick)


def note_tick_ended(work: UnitOfWork, schedule: str, tick: float) -> None:
    """Has a schedule told that the job or run of one of its ticks has ended."""
    its_subject = subject(SCHEDULE, schedule)
    work.todo.append(Continuation(subject=its_subject, kind=Kind.END_TICK, data=codec.encode(tick)))


def end_if_fully_cancelled(work: UnitOfWork, run: Row) -> None:
    """Ends a run that is being cancelled, once none of its jobs is left."""
    if run.state == State.RUNNING and not runs.has_unfinished_jobs(work.connection, run.id):
        end(work, run, State.CANCELLED)


def resume(work: UnitOfWork, run_id: str) -> None:
    """Opens every step that did not succeed again, in a new generation."""
    connection = work.connection
    run = runs.get(connection, run_id)
    if run.state == State.SUCCEEDED:
        return
    refuse_if_not_resumable(run)
    if not run.open_steps and not stored_steps.in_range(connection, run_id, 0, 1):
        raise RequestFailed(f"run {run_id!r} is a tick that has not started", "conflict")
    if run.state == State.RUNNING or runs.has_unfinished_jobs(connection, run_id):
        raise RequestFailed(f"run {run_id!r} is still running: wait, or cancel it", "conflict")
    # Steps are stored in order, and all of them count as open from the start.
    last = max(run.open_steps - 1, 0)
    if not stored_steps.in_range(connection, run_id, last, last + 1):
        cause = f"run {run_id!r} was discarded before all its steps were stored: submit it anew"
        raise RequestFailed(cause, "conflict")

    runs.update(
        connection,
        run_id,
        state=str(State.RUNNING),
        verdict=str(State.SUCCEEDED),
        finished_at=None,
        open_steps=0,
        unprepared=1,
        generation=run.generation + 1,
        **_trace_columns(work, run_id, run.name, run.schedule, run.traceparent),
    )
    if run.schedule is not None:
        schedules.restart_tick(connection, run.schedule, run.tick)
    work.todo.append(of_run(Kind.REOPEN_STEPS, runs.get(connection, run_id)))


def refuse_if_not_resumable(run: Row) -> None:
    if run.forbids_resume:
        cause = f"workflow {run.name!r} forbids resuming run {run.id!r}: submit a new run instead"
        raise RequestFailed(cause, "conflict")


def as_hook_subject(run: Row) -> Run:
    """An ended run, as `after_run` gets it."""
    is_traced = run.traced_at is not None
    return Run(
        id=run.id,
        name=run.name,
        schedule=run.schedule,
        state=State(run.state),
        started_at=moment(run.traced_at if is_traced else run.submitted_at),
        finished_at=moment(run.finished_at),
        parent=run.traced_from if is_traced else run.traceparent,
        traceparent=run.traceparent,
    )


def _trace_columns(
    work: UnitOfWork, run_id: str, name: str, schedule: str | None, parent: str | None
) -> dict[str, Any]:
    """Lets plugins give the run a span. Without one, its steps still continue `parent`."""
    run = Run(
        id=run_id,
        name=name,
        schedule=schedule,
        state=State.RUNNING,
        started_at=moment(work.now),
        finished_at=None,
        parent=parent,
        traceparent=parent,
    )
    work.plugins.tell("before_run", run)
    own = read_traceparent(run.traceparent)
    if own is None or own == parent:
        return {"traceparent": parent, "traced_from": None, "traced_at": None}
    return {"traceparent": own, "traced_from": parent, "traced_at": work.now}
