"""A run's life: it starts, each step's end decides on its children, and it ends."""

import collections
from collections.abc import Sequence

import sqlalchemy as sa

from broker_sched.engine import cancel as cancelling
from broker_sched.engine import release
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import steps as starting
from broker_sched.engine.workflows import trace_links as run_traces
from broker_sched.model import codec
from broker_sched.model.errors import JobNotFound, RequestFailed
from broker_sched.model.job import new_id
from broker_sched.model.states import Reason, State
from broker_sched.model.workflow import ALWAYS, FAILED, SUCCEEDED, Graph, WorkflowData, job_id
from broker_sched.protocol.notices import RUN, Notice
from broker_sched.protocol.requests import Cancelled, CancelOutcome, PickJob
from broker_sched.store.schema import jobs, runs, steps
from broker_sched.store.sql import Bulk, Row, among, each

_UNFINISHED = [str(state) for state in State if not state.is_final]
_ALL_STATES = [str(state) for state in State]

_run = sa.select(*(c for c in runs.c if c.name not in ("meta", "params"))).where(
    runs.c.id == sa.bindparam("run")
)
_add_steps = Bulk(steps)
_of_run = steps.c.run_id == sa.bindparam("run"), among(steps.c.name)
_children = sa.select(steps.c.name, steps.c.children).where(*_of_run)
_undecided = sa.select(steps.c.name, steps.c.runs_when, steps.c.open_parents, steps.c.saw_failure)
_undecided = _undecided.where(*_of_run, steps.c.open_parents.is_not(None))
_specs = sa.select(steps.c.name, steps.c.spec).where(*_of_run)
_count = (
    steps.update()
    .where(steps.c.run_id == sa.bindparam("run"), steps.c.name == sa.bindparam("step"))
    .values(open_parents=sa.bindparam("left"), saw_failure=sa.bindparam("failure"))
)
_progress = runs.update().where(runs.c.id == sa.bindparam("run"))
_still_waiting = sa.select(jobs.c.step).where(among(jobs.c.id), jobs.c.state == str(State.WAITING))


def get(turn: UnitOfWork, run_id: str) -> Row:
    if run := turn.connection.execute(_run, {"run": run_id}).first():
        return run
    raise JobNotFound(f"there is no run {run_id!r}")


def submit(
    turn: UnitOfWork,
    data: WorkflowData,
    graph: Graph,
    schedule: str | None = None,
    tick: float | None = None,
    traceparent: str | None = None,
) -> str:
    """Returns the run's id, which is an earlier run's if that has the same id or key."""
    run_id, connection = data.id or new_id(), turn.connection
    same = runs.c.id == run_id
    if data.key is not None:
        same |= sa.and_(runs.c.key == data.key, runs.c.name == data.name)
    if earlier := connection.scalar(sa.select(runs.c.id).where(same).limit(1)):
        return str(earlier)
    ids = [job_id(run_id, name) for name in data.steps]
    for (taken,) in each(connection, sa.select(jobs.c.id).where(among(jobs.c.id)), ids):
        raise RequestFailed(f"a job has the id {taken!r}, which this run needs", "conflict")
    connection.execute(
        runs.insert(),
        {"id": run_id, "name": data.name, "key": data.key, "schedule": schedule, "tick": tick}
        | {"state": str(State.RUNNING), "verdict": str(State.SUCCEEDED), "generation": 1}
        | {"open_steps": len(data.steps), "submitted_at": turn.now}
        | {"meta": codec.encode(data.meta), "params": codec.encode(data.params)}
        | run_traces.begin(turn, data.name, traceparent),
    )
    run = get(turn, run_id)
    rows = [
        (
            *(
                run_id,
                name,
                position,
                graph.levels[name],
                step.when,
                len(graph.parents[name]) or None,
            ),
            *(False, 0, *map(codec.encode, (graph.children[name], graph.parents[name], step))),
        )
        for position, (name, step) in enumerate(data.steps.items())
    ]
    _add_steps.run(connection, rows)
    release.write(turn, [starting.row_for(run, *entry, turn.now) for entry in data.steps.items()])
    starting.start(turn, run, {n: step for n, step in data.steps.items() if not graph.parents[n]})
    return run_id


def jobs_ended(turn: UnitOfWork, run_id: str, ended: Sequence[Row]) -> None:
    """Each job comes here once in a generation."""
    run = get(turn, run_id)
    if run.verdict == State.CANCELLED:
        _end_if_cancelled_whole(turn, run)
        return
    for name, count in collections.Counter(j.step for j in ended if j.item is not None).items():
        starting.items_ended(turn, run, name, count)
    if own := {job.step: job for job in ended if job.item is None}:
        _decide_children(turn, run, own)
        has_failed = any(job.state not in (State.SUCCEEDED, State.SKIPPED) for job in own.values())
        verdict = str(State.FAILED) if has_failed else run.verdict
        left = run.open_steps - len(own)
        turn.connection.execute(_progress, {"run": run_id, "open_steps": left, "verdict": verdict})
        if not left:
            _end(turn, run, verdict)


def cancel(turn: UnitOfWork, run_id: str) -> Cancelled:
    run = get(turn, run_id)
    if run.state == State.WAITING:  # A tick in line.
        _end(turn, run, str(State.CANCELLED))
        return Cancelled("cancelled", run_id)
    if run.state != State.RUNNING:
        return Cancelled("already_finished", run_id)
    query = sa.select(jobs.c.id, jobs.c.state, jobs.c.phase).where(*_unfinished(run))
    rows = turn.connection.execute(query).all()
    # A step that gathers shows as running, but no worker has it.
    here = {r.id for r in rows if r.state in cancelling.IN_THE_STORE or not r.phase}
    sent = [r.id for r in rows if r.state in cancelling.IN_THE_BROKER]
    turn.connection.execute(_progress, {"run": run_id, "verdict": str(State.CANCELLED)})
    release.end(turn, here, State.CANCELLED, Reason.CANCELLED, cancelling.CAUSE)
    cancelling.cancel_provisionally(turn, sent)
    outcome: CancelOutcome = "cancelled"
    if len(here) < len(rows):
        cancelling.announce(turn, Notice(RUN, run_id, run.generation))
        outcome = "pending" if len(here) + len(sent) == len(rows) else "already_started"
    _end_if_cancelled_whole(turn, run)
    return Cancelled(outcome, run_id)


def cancel_job_or_fan_out(turn: UnitOfWork, pick: PickJob) -> Cancelled:
    """Cancelling a `for_each` step cancels its jobs, and it ends when they have."""
    # Neither a step that gathers nor an item that is held back was ever released.
    this = jobs.c.id == pick.id, jobs.c.phase == 0, jobs.c.run_id.is_not(None)
    query = sa.select(jobs.c.id, jobs.c.state, jobs.c.run_id, jobs.c.step, jobs.c.item).where(*this)
    row = turn.connection.execute(query).first()
    if row is not None and row.state == State.WAITING and row.item is not None:
        starting.cancel_held_back(turn, get(turn, row.run_id), row.step, [row.id])
        return Cancelled("cancelled", row.id)
    if row is None or row.state != State.RUNNING:
        return cancelling.cancel_job(turn, pick)
    turn.connection.execute(jobs.update().where(*this).values(reason=str(Reason.CANCELLED)))
    run = get(turn, row.run_id)
    items = starting.unfinished_items(turn, run, row.step)
    starting.cancel_held_back(turn, run, row.step, [item.id for item in items if not item.phase])
    for item in items:
        if item.phase:
            cancelling.cancel_job(turn, PickJob(item.id))
    return Cancelled("already_started", pick.id)


def resume(turn: UnitOfWork, run_id: str) -> None:
    """Opens every step that did not succeed again, in a new generation."""
    run, connection = get(turn, run_id), turn.connection
    if run.state == State.SUCCEEDED:
        return
    if not connection.scalar(sa.select(sa.exists().where(steps.c.run_id == run_id))):
        raise RequestFailed(f"run {run_id!r} is a tick that has not started", "conflict")
    if run.state == State.RUNNING or connection.scalar(
        sa.select(jobs.c.id).where(*_unfinished(run)).limit(1)
    ):
        raise RequestFailed(f"run {run_id!r} is still running: wait, or cancel it", "conflict")
    of_run = jobs.c.run_id == run_id, jobs.c.state == str(State.SUCCEEDED)
    done = set(connection.scalars(sa.select(jobs.c.step).where(*of_run, jobs.c.item.is_(None))))
    again = [
        s
        for s in connection.execute(steps.select().where(steps.c.run_id == run_id))
        if s.name not in done
    ]
    afresh = {"state": str(State.RUNNING), "verdict": str(State.SUCCEEDED), "finished_at": None}
    afresh |= run_traces.begin(turn, run.name, run.traceparent)
    connection.execute(
        _progress,
        afresh | {"run": run_id, "open_steps": len(again), "generation": run.generation + 1},
    )
    # A late event of an earlier generation must find nothing open.
    stale = jobs.c.run_id == run_id, jobs.c.state.in_(_ALL_STATES), jobs.c.is_open
    connection.execute(jobs.update().where(*stale).values(is_open=False))
    run = get(turn, run_id)
    if not again:
        _end(turn, run, str(State.SUCCEEDED))
        return
    specs = {s.name: starting.read_step(s.spec) for s in again}
    left = {s.name: len(set(codec.decode(s.parents)) - done) for s in again}
    release.write(turn, [starting.row_for(run, *entry, turn.now) for entry in specs.items()])
    connection.execute(
        _count,
        [{"run": run_id, "step": n, "left": k or None, "failure": False} for n, k in left.items()],
    )
    ready = {name: step for name, step in specs.items() if not left[name]}
    _skip(turn, run, {name: False for name, step in ready.items() if step.when == FAILED})
    starting.start(turn, run, {name: step for name, step in ready.items() if step.when != FAILED})


def _decide_children(turn: UnitOfWork, run: Row, ended: dict[str, Row]) -> None:
    connection = turn.connection
    parents: collections.defaultdict[str, list[Row]] = collections.defaultdict(list)
    for name, children in each(connection, _children, ended, run=run.id):
        for child in codec.decode(children):
            parents[child].append(ended[name])
    counts, ready, skipped = [], [], {}
    for step in each(connection, _undecided, parents, run=run.id):
        unhappy = [job for job in parents[step.name] if job.state != State.SUCCEEDED]
        failure = step.saw_failure or any(job.reason != Reason.NOT_NEEDED for job in unhappy)
        left = step.open_parents - len(parents[step.name])
        if step.runs_when == SUCCEEDED and unhappy:  # At once: no other parent can save it.
            skipped[step.name], left = failure, 0
        elif not left and (step.runs_when in (SUCCEEDED, ALWAYS) or failure):
            ready.append(step.name)
        elif not left:
            skipped[step.name] = False
        counts.append({"run": run.id, "step": step.name, "left": left or None, "failure": failure})
    if counts:
        connection.execute(_count, counts)
    # One of them may have been cancelled while it waited.
    ids = [job_id(run.id, name) for name in (*ready, *skipped)]
    waiting = {name for (name,) in each(connection, _still_waiting, ids)}
    _skip(turn, run, {name: failure for name, failure in skipped.items() if name in waiting})
    specs = each(connection, _specs, [name for name in ready if name in waiting], run=run.id)
    starting.start(turn, run, {name: starting.read_step(spec) for name, spec in specs})


def _skip(turn: UnitOfWork, run: Row, after_failure: dict[str, bool]) -> None:
    for failure, reason, cause in (
        (True, Reason.UPSTREAM_FAILED, "a step before it did not succeed"),
        (False, Reason.NOT_NEEDED, "no step before it failed"),
    ):
        ids = [job_id(run.id, name) for name, why in after_failure.items() if why is failure]
        release.end(turn, ids, State.SKIPPED, reason, cause)


def _end_if_cancelled_whole(turn: UnitOfWork, run: Row) -> None:
    unfinished = sa.select(jobs.c.id).where(*_unfinished(run)).limit(1)
    if run.state == State.RUNNING and turn.connection.scalar(unfinished) is None:
        _end(turn, run, str(State.CANCELLED))


def _end(turn: UnitOfWork, run: Row, state: str) -> None:
    turn.connection.execute(_progress, {"run": run.id, "state": state, "finished_at": turn.now})
    turn.ended.append(run.id)
    turn.ended_runs.append(get(turn, run.id))
    if run.schedule is not None:
        turn.ended_ticks.append((run.schedule, run.tick))


def _unfinished(run: Row) -> tuple[sa.ColumnElement[bool], ...]:
    return jobs.c.run_id == run.id, jobs.c.state.in_(_UNFINISHED)
