"""Cancels jobs and runs: exactly while they are in the store, and else by a notice to workers."""

from collections.abc import Sequence

from broker_sched.engine import notices
from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import fan_outs, runs
from broker_sched.model.outcome import CANCELLED
from broker_sched.model.rank import PHASE_UNRELEASED, has_ended
from broker_sched.model.states import State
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
from broker_sched.store.queries import jobs, steps
from broker_sched.store.queries import runs as stored_runs
from broker_sched.store.queries.steps import FanOut
from broker_sched.store.sql import Row

_NOTICE_SECONDS = 10
"""The time within which a notice is assumed to reach every worker."""


def cancel_job(work: UnitOfWork, pick: PickJob) -> Cancelled:
    job = jobs.find(work.connection, pick)
    if job is None:  # The cancel may have overtaken the submit.
        notice = Notice(JOB, pick.id) if pick.id else notices.cancel_of_key(pick.task, pick.key)
        notices.announce(work, [notice])
        return Cancelled("pending", None)
    if State(job.state).is_final and has_ended(job.phase):
        return Cancelled("already_finished", job.id)

    is_unreleased_step = job.run_id is not None and job.phase == PHASE_UNRELEASED
    if is_unreleased_step and job.state == State.RUNNING:
        _cancel_fan_out(work, job)
    elif is_unreleased_step and job.state == State.WAITING and job.item is not None:
        fan_outs.cancel_held_items(work, FanOut(job.run_id, job.step), [job.id])
    else:
        cancel_jobs(work, [job])

    if job.state in IN_THE_STORE:
        return Cancelled("cancelled", job.id)
    return Cancelled("already_started" if job.state == State.RUNNING else "pending", job.id)


def cancel_jobs(work: UnitOfWork, rows: Sequence[Row]) -> None:
    """Cancels unfinished jobs. None of them may be a fan-out, or an item that one holds back."""
    apply(work, CANCEL, [job.id for job in rows if job.state in IN_THE_STORE], CANCELLED)
    released = [job for job in rows if job.state not in IN_THE_STORE]
    notices.announce(work, [Notice(JOB, job.id, job.generation) for job in released])
    _cancel_in_broker(work, [job.id for job in released if job.state in IN_THE_BROKER])


def cancel_run(work: UnitOfWork, run_id: str) -> Cancelled:
    run = stored_runs.get(work.connection, run_id)
    if run.state == State.WAITING:  # A tick that waits for the one before it.
        runs.end(work, run, State.CANCELLED)
        return Cancelled("cancelled", run_id)
    if run.state != State.RUNNING:
        return Cancelled("already_finished", run_id)

    in_store, in_broker, fanned_out, in_workers = [], [], [], []
    for job in stored_runs.unfinished_jobs(work.connection, run_id):
        if job.state in IN_THE_STORE:
            in_store.append(job.id)
        elif job.state in IN_THE_BROKER:
            in_broker.append(job.id)
        elif job.phase == PHASE_UNRELEASED:
            fanned_out.append(job.id)
        else:
            in_workers.append(job.id)

    stored_runs.update(work.connection, run_id, verdict=str(State.CANCELLED))
    apply(work, CANCEL, in_store, CANCELLED)
    apply(work, CANCEL_FAN_OUT, fanned_out, CANCELLED)
    _cancel_in_broker(work, in_broker)
    outcome: CancelOutcome = "cancelled"
    if in_broker or in_workers:
        notices.announce(work, [Notice(RUN, run_id, run.generation)])
        outcome = "already_started" if in_workers else "pending"
    runs.end_if_fully_cancelled(work, run)
    return Cancelled(outcome, run_id)


def _cancel_fan_out(work: UnitOfWork, job: Row) -> None:
    """Cancels the items. The fan-out itself ends when they have."""
    fan_out = FanOut(job.run_id, job.step)
    steps.request_cancel(work.connection, job.id)
    items = steps.unfinished_items(work.connection, fan_out)
    held = [item.id for item in items if item.phase == PHASE_UNRELEASED]
    fan_outs.cancel_held_items(work, fan_out, held)
    others = [item.id for item in items if item.phase != PHASE_UNRELEASED]
    cancel_jobs(work, jobs.get(work.connection, others))


def _cancel_in_broker(work: UnitOfWork, ids: Sequence[str]) -> None:
    """Marks jobs as cancelled whose messages the workers will drop."""
    # The notice will reach workers before these do, so a run need not wait out their backoff.
    far_off = jobs.retrying_after(work.connection, ids, work.now + _NOTICE_SECONDS)
    jobs.begin_next_attempt_if_retrying(work.connection, ids)
    apply(work, CANCEL_IN_BACKOFF, [each for each in ids if each in far_off], CANCELLED)
    apply(work, CANCEL_PROVISIONALLY, [each for each in ids if each not in far_off], CANCELLED)
