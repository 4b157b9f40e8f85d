"""The life of a run: it starts, the end of each job moves it on, it ends, and it may be resumed."""

import collections
from collections.abc import Sequence
from typing import Any

from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import fan_outs, step_jobs, steps
from broker_sched.hooks.subjects import Run
from broker_sched.model import codec
from broker_sched.model.errors import RequestFailed
from broker_sched.model.job import new_id
from broker_sched.model.states import State
from broker_sched.model.times import moment
from broker_sched.model.transitions import HOLD, RESUME
from broker_sched.model.workflow import FAILED, Graph, WorkflowData, job_id
from broker_sched.protocol.headers import read_traceparent
from broker_sched.store.queries import jobs, runs
from broker_sched.store.queries import steps as stored_steps
from broker_sched.store.queries.steps import Countdown, FanOut
from broker_sched.store.sql import Row


def submit(
    work: UnitOfWork,
    data: WorkflowData,
    graph: Graph,
    *,
    schedule: str | None = None,
    tick: float | None = None,
    traceparent: str | None = None,
) -> str:
    """Starts a run and returns its id. If a run has the same id or key, it returns that one's."""
    connection, run_id = work.connection, data.id or new_id()
    if earlier := runs.find_same(connection, run_id, data.name, data.key):
        return earlier
    if taken := jobs.get(connection, [job_id(run_id, name) for name in data.steps]):
        raise RequestFailed(f"a job has the id {taken[0].id!r}, which this run needs", "conflict")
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
        submitted_at=work.now,
        meta=codec.encode(data.meta),
        params=codec.encode(data.params),
        **_trace_columns(work, run_id, data.name, schedule, traceparent),
    )
    run = runs.get(connection, run_id)
    stored_steps.add(connection, run_id, data.steps, graph)
    apply(work, HOLD, [step_jobs.placeholder(work, run, n, step) for n, step in data.steps.items()])
    steps.start(work, run, {n: step for n, step in data.steps.items() if not graph.parents[n]})
    return run_id


def jobs_ended(work: UnitOfWork, run_id: str, ended: Sequence[Row]) -> None:
    """Moves a run on after some of its jobs have ended. Each comes here once in a generation."""
    run = runs.get(work.connection, run_id)
    if run.verdict == State.CANCELLED:
        end_if_fully_cancelled(work, run)
        return
    items_by_step = collections.Counter(job.step for job in ended if job.item is not None)
    for name, count in items_by_step.items():
        fan_outs.items_ended(work, FanOut(run_id, name), count)

    ended_steps = {job.step: job for job in ended if job.item is None}
    if not ended_steps:
        return
    steps.parents_ended(work, run, ended_steps)
    went_well = all(job.state in (State.SUCCEEDED, State.SKIPPED) for job in ended_steps.values())
    verdict = State(run.verdict) if went_well else State.FAILED
    open_steps = run.open_steps - len(ended_steps)
    runs.update(work.connection, run_id, open_steps=open_steps, verdict=str(verdict))
    if not open_steps:
        end(work, run, verdict)


def end(work: UnitOfWork, run: Row, state: State) -> None:
    runs.update(work.connection, run.id, state=str(state), finished_at=work.now)
    work.finished_ids.append(run.id)
    work.ended_runs.append(runs.get(work.connection, run.id))
    if run.schedule is not None:
        work.ended_ticks.append((run.schedule, run.tick))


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
    parents = stored_steps.parents_by_step(connection, run_id)
    if not parents:
        raise RequestFailed(f"run {run_id!r} is a tick that has not started", "conflict")
    if run.state == State.RUNNING or runs.has_unfinished_jobs(connection, run_id):
        raise RequestFailed(f"run {run_id!r} is still running: wait, or cancel it", "conflict")

    done = stored_steps.succeeded(connection, run_id)
    open_parents = {name: len(set(parents[name]) - done) for name in parents if name not in done}
    runs.update(
        connection,
        run_id,
        state=str(State.RUNNING),
        verdict=str(State.SUCCEEDED),
        finished_at=None,
        open_steps=len(open_parents),
        generation=run.generation + 1,
        **_trace_columns(work, run_id, run.name, run.schedule, run.traceparent),
    )
    runs.close_jobs(connection, run_id)  # A late event of the last generation must move nothing.
    run = runs.get(connection, run_id)
    if open_parents:
        _reopen_steps(work, run, open_parents)
    else:
        end(work, run, State.SUCCEEDED)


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


def _reopen_steps(work: UnitOfWork, run: Row, open_parents: dict[str, int]) -> None:
    specs = stored_steps.specs(work.connection, run.id, open_parents)
    apply(work, RESUME, [step_jobs.placeholder(work, run, n, step) for n, step in specs.items()])
    countdowns = [Countdown(name, count, saw_failure=False) for name, count in open_parents.items()]
    stored_steps.save_countdowns(work.connection, run.id, countdowns)
    ready = {name: step for name, step in specs.items() if not open_parents[name]}
    # All parents of these steps have succeeded, so one that waits for a failure has no work.
    steps.skip_as_not_needed(work, run, [n for n, step in ready.items() if step.when == FAILED])
    steps.start(work, run, {n: step for n, step in ready.items() if step.when != FAILED})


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
