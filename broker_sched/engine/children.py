"""Starts and cancels the children of durable functions, and writes their ends into the journal.

The journal gets a copy of each result, so retention may remove a child while its parent waits.
"""

from collections.abc import Collection, Sequence

import msgspec

from broker_sched.engine import bulk, cancel
from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import preparing, runs
from broker_sched.engine.workflows.step_jobs import LARGEST_GATHER
from broker_sched.model import codec
from broker_sched.model.continuation import Continuation, Kind, of_job
from broker_sched.model.errors import InvalidJob, RequestFailed
from broker_sched.model.job import read_job
from broker_sched.model.journal import NOT_STARTED, EntryKind
from broker_sched.model.outcome import Error, Outcome, failure
from broker_sched.model.states import Reason, State
from broker_sched.model.transitions import ADMIT, REPLAY
from broker_sched.model.workflow import read_workflow
from broker_sched.protocol.requests import PickJob
from broker_sched.settings import LARGEST_SIZE
from broker_sched.store.queries import entries, jobs, journals
from broker_sched.store.queries import runs as stored_runs
from broker_sched.store.rows import PendingJob
from broker_sched.store.sql import Row

_ROWS_PER_RUN = 25


def start(work: UnitOfWork, continuation: Continuation) -> None:
    """Starts a slice of the children that a function waits for, from the cursor's position on."""
    connection = work.connection
    if (journal := journals.find(connection, continuation.name)) is None:
        return
    rows = entries.unstarted_children(
        connection, journal.seq, continuation.cursor, work.budget.slice_rows
    )
    taken = {row.id: row for row in jobs.lock(connection, {row.child_id for row in rows})}
    new: dict[str, PendingJob] = {}
    done: list[Row] = []
    for entry in rows:
        if done and work.budget.is_spent:
            break
        done.append(entry)
        try:
            if entry.kind == EntryKind.RUN:
                _start_run(work, journal.job_id, entry)
            elif entry.child_id in new or (entry.child_id in taken and entry.attempt == 1):
                raise InvalidJob(f"another job has the id {entry.child_id!r}")
            elif entry.child_id in taken:
                _repeat_job(work, journal.job_id, entry, taken[entry.child_id])
            else:
                job = read_job(entry.request, LARGEST_SIZE)
                new[entry.child_id] = PendingJob.of(
                    job, entry.child_id, work.now, body=entry.request, traceparent=entry.traceparent
                )
        except (InvalidJob, RequestFailed) as refusal:
            kind = NOT_STARTED if entry.attempt == 1 else "NotReplayed"
            _end(work, journal.job_id, entry, Outcome(error=Error(kind, str(refusal))))
    entries.update(connection, journal.seq, [entry.position for entry in done], request=None)
    apply(work, ADMIT, list(new.values()))
    if done and entries.count_from(connection, journal.seq, done[-1].position + 1):
        work.todo.append(continuation.then(cursor=done[-1].position + 1))


def _repeat_job(work: UnitOfWork, parent_id: str, entry: Row, job: Row) -> None:
    """The parent was replayed. A child that is a durable function must keep its steps too."""
    if job.state in REPLAY.sources:
        work.require_exclusive()
        bulk.replay_job(work, PickJob(job.id))
    elif State(job.state).is_final:
        (ended,) = jobs.outcomes(work.connection, [job.id])
        _end(work, parent_id, entry, _outcome_of_job(ended))


def _start_run(work: UnitOfWork, parent_id: str, entry: Row) -> None:
    work.budget.spend(_ROWS_PER_RUN)
    if (run := stored_runs.find(work.connection, entry.child_id)) is None:
        plan = preparing.plan(read_workflow(entry.request))
        runs.submit(work, plan, traceparent=entry.traceparent)
        return
    if entry.attempt == 1:
        raise InvalidJob(f"another run has the id {run.id!r}")
    work.require_exclusive()
    if run.state == State.SUCCEEDED:
        _end(work, parent_id, entry, _outcome_of_run(work, run))
    elif run.state != State.RUNNING:
        runs.resume(work, run.id)


def _end(work: UnitOfWork, parent_id: str, entry: Row, outcome: Outcome) -> None:
    entries.end(work.connection, [(entry, outcome)], work.now)
    work.todo.append(of_job(Kind.END_WAITS, parent_id))


def jobs_ended(work: UnitOfWork, ids: Collection[str]) -> None:
    if waiting := entries.awaiting(work.connection, EntryKind.JOB, ids):
        ended = jobs.outcomes(work.connection, {entry.child_id for entry in waiting})
        outcomes = {job.id: _outcome_of_job(job) for job in ended}
        _tell_parents(work, [(entry, outcomes[entry.child_id]) for entry in waiting])


def runs_ended(work: UnitOfWork, ids: Collection[str]) -> None:
    ends = [
        (entry, _outcome_of_run(work, stored_runs.get(work.connection, entry.child_id)))
        for entry in entries.awaiting(work.connection, EntryKind.RUN, ids)
    ]
    _tell_parents(work, ends)


def _tell_parents(work: UnitOfWork, ends: Sequence[tuple[Row, Outcome]]) -> None:
    entries.end(work.connection, ends, work.now)
    work.todo += [of_job(Kind.END_WAITS, each) for each in {entry.job_id for entry, _ in ends}]


def _outcome_of_job(job: Row) -> Outcome:
    if job.state == State.SUCCEEDED:
        return Outcome(msgspec.Raw(job.result or b"null"))
    if job.error is None:
        return Outcome(error=Error(job.state.title(), f"job {job.id} is {job.state}"))
    return Outcome(error=msgspec.json.decode(job.error, type=Error))


def _outcome_of_run(work: UnitOfWork, run: Row) -> Outcome:
    if run.state != State.SUCCEEDED:
        message = f"run {run.id} {run.state}"
        if step := stored_runs.a_failed_step(work.connection, run.id):
            error = msgspec.json.decode(step.error, type=Error)
            message += f"; step {step.step!r}: {error.type}: {error.message}"
        return Outcome(error=Error("RunFailed", message))
    if (results := stored_runs.results_within(work.connection, run.id, LARGEST_GATHER)) is None:
        cause = f"the results of run {run.id} are over the limit of {LARGEST_GATHER:,} bytes"
        return failure(Reason.TOO_LARGE, cause)
    by_step = {name: msgspec.Raw(result or b"null") for name, result in results.items()}
    return Outcome(msgspec.Raw(codec.encode(by_step)))


def cancel_some(work: UnitOfWork, continuation: Continuation) -> None:
    """Cancels a slice of a cancelled function's waits, and their children.

    The cursor is the journal's length at the cancel. What comes later is the function's clean-up.
    """
    work.require_exclusive()
    connection, most = work.connection, work.budget.slice_rows
    if (journal := journals.find(connection, continuation.name)) is None:
        return
    rows = entries.open_before(connection, journal.seq, continuation.cursor, most)
    cancelled = {"state": str(State.CANCELLED), "finished_at": work.now}
    entries.update(
        connection, journal.seq, [row.position for row in rows], request=None, **cancelled
    )
    started = [row for row in rows if row.has_started]
    children = jobs.get(connection, [row.child_id for row in started if row.kind == EntryKind.JOB])
    cancel.cancel_jobs(work, [job for job in children if not State(job.state).is_final])
    run_ids = [row.child_id for row in started if row.kind == EntryKind.RUN]
    for run_id in stored_runs.existing(connection, run_ids):
        cancel.cancel_run(work, run_id)
    work.budget.spend(len(rows) + _ROWS_PER_RUN * len(run_ids))
    work.todo.append(continuation if len(rows) == most else of_job(Kind.END_WAITS, journal.job_id))
