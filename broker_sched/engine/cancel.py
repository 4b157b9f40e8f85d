"""Cancels jobs and runs: exactly while they are in the store, and else by a notice to workers."""

import collections
from collections.abc import Sequence

from broker_sched.engine import journals, notices
from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import fan_outs, runs
from broker_sched.model.continuation import Continuation, Kind, of_run
from broker_sched.model.outcome import CANCELLED
from broker_sched.model.rank import PHASE_UNRELEASED, has_ended
from broker_sched.model.states import UNFINISHED_STATES, State
from broker_sched.model.transitions import (
    CANCEL,
    CANCEL_FAN_OUT,
    CANCEL_IN_BACKOFF,
    CANCEL_PROVISIONALLY,
    IN_THE_BROKER,
    IN_THE_STORE,
)
from broker_sched.protocol.notices import JOB, RUN, Notice
from broker_sched.protocol.requests import Cancelled, CancelOutcome, PickJob
from broker_sched.store.queries import jobs, keys, set_aside, steps
from broker_sched.store.queries import runs as stored_runs
from broker_sched.store.queries.steps import FanOut
from broker_sched.store.sql import Row

_NOTICE_SECONDS = 10
"""The time within which a notice is assumed to reach every worker."""


def cancel_job(work: UnitOfWork, pick: PickJob) -> Cancelled:
    work.require_exclusive()
    job = jobs.find(work.connection, pick)
    if job is None:  # The cancel may have overtaken the submit.
        notice = Notice(JOB, pick.id) if pick.id else notices.cancel_of_key(pick.task, pick.key)
        notices.announce(work, [notice])
        return Cancelled("pending", None)
    if State(job.state).is_final and has_ended(job.phase):
        return Cancelled("already_finished", job.id)

    if pick.id != job.id:  # By its key or a duplicate's id, so the unsure duplicates are meant too.
        keys.drop_spares(work.connection, [job.id])
    return Cancelled(cancel_jobs(work, [job])[job.id], job.id)


def cancel_jobs(work: UnitOfWork, rows: Sequence[Row]) -> dict[str, CancelOutcome]:
    """Cancels unfinished jobs, given as brief rows. Returns the outcome for each id."""
    work.require_exclusive()
    held_items = collections.defaultdict(list)
    others = []
    cleaning_up = journals.request_cancels(work, [job.id for job in rows])
    for job in (job for job in rows if job.id not in cleaning_up):
        is_unreleased_step = job.run_id is not None and job.phase == PHASE_UNRELEASED
        if is_unreleased_step and job.state == State.RUNNING:
            _cancel_fan_out(work, job)
        elif is_unreleased_step and job.state == State.WAITING and job.item is not None:
            held_items[FanOut(job.run_id, job.step)].append(job.id)
        else:
            others.append(job)
    for fan_out, ids in held_items.items():
        fan_outs.cancel_held_items(work, fan_out, ids)
    _cancel_plain_jobs(work, others)
    return {job.id: _outcome(job, is_cleaning_up=job.id in cleaning_up) for job in rows}


def _outcome(job: Row, *, is_cleaning_up: bool) -> CancelOutcome:
    if is_cleaning_up or job.state == State.RUNNING:
        return "already_started"
    return "cancelled" if job.state in IN_THE_STORE else "pending"


def _cancel_plain_jobs(work: UnitOfWork, rows: Sequence[Row]) -> None:
    apply(work, CANCEL, [job.id for job in rows if job.state in IN_THE_STORE], CANCELLED)
    released = [job for job in rows if job.state not in IN_THE_STORE]
    notices.announce(work, [Notice(JOB, job.id, job.generation) for job in released])
    _cancel_in_broker(work, [job.id for job in released if job.state in IN_THE_BROKER])


def cancel_run(work: UnitOfWork, run_id: str) -> Cancelled:
    """The run stays `running` until all of its jobs have ended. None is started meanwhile."""
    work.require_exclusive()
    run = stored_runs.get(work.connection, run_id)
    if run.state == State.WAITING:  # A tick that waits for the one before it.
        runs.end(work, run, State.CANCELLED)
        return Cancelled("cancelled", run_id)
    if run.state != State.RUNNING:
        return Cancelled("already_finished", run_id)

    cancelling = of_run(Kind.CANCEL_RUN, run)
    stored_runs.update(work.connection, run_id, verdict=str(State.CANCELLED))
    set_aside.remove(work.connection, cancelling.subject)
    outcome: CancelOutcome = "cancelled"
    if stored_runs.running_jobs(work.connection, run_id, 1, fan_outs=False):
        outcome = "already_started"
    elif stored_runs.jobs_in(work.connection, run_id, IN_THE_BROKER, 1):
        outcome = "pending"
    if not run.unprepared:  # Or else this follows once its steps are written.
        cancel_jobs_of_run(work, run, cancelling)
    # The clock or a limit may release a job before its slice comes, so a large run needs a notice.
    if outcome != "cancelled" or stored_runs.jobs_in(work.connection, run_id, IN_THE_STORE, 1):
        notices.announce(work, [Notice(RUN, run_id, run.generation)])
    return Cancelled(outcome, run_id)


def cancel_jobs_of_run(work: UnitOfWork, run: Row, continuation: Continuation) -> None:
    work.require_exclusive()
    connection, most = work.connection, work.budget.slice_rows
    in_store = stored_runs.jobs_in(connection, run.id, IN_THE_STORE, most)
    in_broker = stored_runs.jobs_in(connection, run.id, IN_THE_BROKER, most)
    fanned_out = stored_runs.running_jobs(connection, run.id, most, fan_outs=True)
    functions = stored_runs.running_functions(connection, run.id, most)
    fitting = set(jobs.first_that_fit(connection, in_store + in_broker))
    is_cut = len(fitting) < len(in_store + in_broker)
    fitting -= journals.request_cancels(work, [*fitting, *functions])
    apply(work, CANCEL, [each for each in in_store if each in fitting], CANCELLED)
    apply(work, CANCEL_FAN_OUT, fanned_out, CANCELLED)
    _cancel_in_broker(work, [each for each in in_broker if each in fitting])
    if is_cut or most in map(len, (in_store, in_broker, fanned_out, functions)):
        work.todo.append(continuation)
    else:
        runs.end_if_fully_cancelled(work, run)


def _cancel_fan_out(work: UnitOfWork, job: Row) -> None:
    """Has the items cancelled. The fan-out itself ends when they have."""
    steps.request_cancel(work.connection, FanOut(job.run_id, job.step))
    run = stored_runs.get(work.connection, job.run_id)
    work.todo.append(of_run(Kind.CANCEL_ITEMS, run, step=job.step))


def cancel_items(work: UnitOfWork, run: Row, continuation: Continuation) -> None:
    fan_out, first = FanOut(run.id, str(continuation.step)), continuation.cursor
    end = first + work.budget.slice_rows
    items = steps.items_in_range(work.connection, fan_out, UNFINISHED_STATES, first, end)
    positions = sorted(items)
    ids = jobs.first_that_fit(work.connection, [items[position] for position in positions])
    if len(ids) < len(items):
        end = positions[len(ids)]
    cancel_jobs(work, jobs.get(work.connection, ids))
    if steps.has_unfinished_items_from(work.connection, fan_out, end):
        work.todo.append(continuation.then(cursor=end))


def _cancel_in_broker(work: UnitOfWork, ids: Sequence[str]) -> None:
    """Marks jobs as cancelled whose messages the workers will drop."""
    # The notice will reach workers before these do, so a run need not wait out their backoff.
    far_off = jobs.retrying_after(work.connection, ids, work.now + _NOTICE_SECONDS)
    jobs.begin_next_attempt_if_retrying(work.connection, ids)
    apply(work, CANCEL_IN_BACKOFF, [each for each in ids if each in far_off], CANCELLED)
    apply(work, CANCEL_PROVISIONALLY, [each for each in ids if each not in far_off], CANCELLED)
