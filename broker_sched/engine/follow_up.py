"""Finishes a unit of work: runs the continuations that it has made, and stores those left over."""

import collections
import logging
from collections.abc import Callable, Mapping

from broker_sched.engine import (
    cancel,
    children,
    fairness,
    keys,
    limit_changes,
    limits,
    retention,
    waits,
)
from broker_sched.engine.isolation import blame
from broker_sched.engine.schedules import ticks
from broker_sched.engine.unit_of_work import UnitOfWork, concurrent
from broker_sched.engine.workflows import fan_outs, preparing, runs, steps
from broker_sched.model import codec
from broker_sched.model.continuation import RUN, SUBJECT_TYPES, Continuation, Kind, subject
from broker_sched.model.states import State
from broker_sched.store.queries import continuations, jobs, set_aside
from broker_sched.store.queries import runs as stored_runs
from broker_sched.store.sql import Row, chunks

log = logging.getLogger("broker_sched.server")

_MOST_SUBJECTS = 50
_ROWS_PER_CONTINUATION = 5

_HANDLERS: dict[Kind, Callable[[UnitOfWork, Continuation], None]] = {
    Kind.GRANT_PERMITS: limits.grant,
    Kind.APPLY_LIMIT: limit_changes.apply_to_keys,
    Kind.GIVE_TURNS: fairness.give_turns,
    Kind.ANSWER_DUPLICATES: keys.answer_duplicates,
    Kind.END_WAITS: waits.end,
    Kind.FORGET_ENTRIES: waits.forget_entries,
    Kind.START_CHILDREN: children.start,
    Kind.CANCEL_CHILDREN: children.cancel_some,
    Kind.FIRE_MISSED_TICKS: ticks.fire_missed,
    Kind.END_TICK: ticks.tick_ended,
    Kind.CANCEL_TICKS: ticks.cancel_ticks,
    Kind.REMOVE_RUN: retention.remove_rest_of_run,
}

_RunHandler = Callable[[UnitOfWork, Row, Continuation], None]
_PREPARING: dict[Kind, _RunHandler] = {
    Kind.STORE_STEPS: preparing.store_steps,
    Kind.REOPEN_STEPS: preparing.reopen_steps,
    Kind.COUNT_PARENTS: preparing.count_parents,
}
_RUNNING: dict[Kind, _RunHandler] = {
    Kind.FIND_READY_STEPS: runs.begin,
    Kind.START_STEPS: steps.start_named,
    Kind.COUNT_ENDED_JOBS: runs.jobs_ended,
    Kind.TELL_CHILDREN: steps.tell_children,
    Kind.MAKE_ITEMS: fan_outs.make_items,
    Kind.START_HELD_ITEMS: fan_outs.start_held_items,
    Kind.CANCEL_ITEMS: cancel.cancel_items,
    Kind.CANCEL_RUN: cancel.cancel_jobs_of_run,
}


Position = Mapping[str, str | None]
"""For each type of subject, the one that was served last. The type whose turn it is comes first."""
START: Position = dict.fromkeys(SUBJECT_TYPES)


class _SubjectFailed(Exception):
    def __init__(self, its_subject: str, cause: str) -> None:
        self.subject = its_subject
        self.cause = cause


def finish(work: UnitOfWork) -> None:
    """Runs before every commit. A subject whose continuation fails is set aside."""
    failed: dict[str, str] = {}
    while (
        work.todo
        or work.jobs_to_close
        or work.runs_to_close
        or work.changed_limits
        or work.changed_queues
    ):
        try:
            with work.savepoint():
                left = _run_within_budget(work, set(failed))
        except _SubjectFailed as failure:
            failed[failure.subject] = failure.cause
        else:
            continuations.add(work.connection, left)
            work.has_left_work |= bool(left)
    for its_subject, cause in failed.items():
        log.error("%r cannot go on, and is set aside: %s", its_subject, cause)
        set_aside.add(work.connection, its_subject, cause)


@concurrent
def resume(work: UnitOfWork, position: Position = START) -> Position | None:
    """Goes on with stored continuations. Returns where it stopped, or None if it could lock none.

    The types of subject take turns, and so do the subjects of each. In one circle of them all,
    a schedule, limit or queue would get a single slice for every backlog of runs.
    """
    with_work = continuations.types_with_work(work.connection)
    served: dict[str, str] = {}
    for subject_type, after in position.items():
        if subject_type in with_work and (last := _resume_type(work, subject_type, after)):
            served[subject_type] = last
            if work.budget.is_spent:
                break
    if not served:
        return None
    return {each: after for each, after in position.items() if each not in served} | served


def _resume_type(work: UnitOfWork, subject_type: str, after: str | None) -> str | None:
    """Serves one type's subjects until the budget is spent. Returns the last that it served."""
    last = None
    while last is None or not work.budget.is_spent:
        its_subject = continuations.lock_next(work.connection, subject_type, last or after)
        if its_subject is None:
            break
        work.note_locked(its_subject)
        last = its_subject
        work.budget.spend(_ROWS_PER_CONTINUATION)
        if continuation := continuations.take_first(work.connection, its_subject):
            work.todo.append(continuation)
            finish(work)
    return last


def _run_within_budget(work: UnitOfWork, skipped: set[str]) -> list[Continuation]:
    """Runs round after round, since each may make more to do. Returns what is left."""
    left = []
    has_begun = False
    while round_ := _next_round(work):
        locked: set[str] = set()
        for chunk in chunks(round_, _MOST_SUBJECTS):
            # The first always runs, so that a slow database still makes progress.
            if not (work.budget.is_spent and has_begun):
                locked = work.try_to_lock({each.subject for each in chunk} - skipped)
            for each in chunk:
                may_run = each.subject in locked and not (work.budget.is_spent and has_begun)
                if may_run and _run(work, each):
                    has_begun = True
                else:
                    left.append(each)
    return left


def _next_round(work: UnitOfWork) -> list[Continuation]:
    _close_jobs(work)
    run_ids, work.runs_to_close = work.runs_to_close, []
    children.runs_ended(work, run_ids)
    round_ = fairness.take_changes(work) + work.todo + limits.take_changes(work)
    work.todo = []
    return round_


def _run(work: UnitOfWork, continuation: Continuation) -> bool:
    """Does one slice. Returns False if the continuation must wait for others of its subject."""
    work.budget.spend(_ROWS_PER_CONTINUATION)
    try:
        if handler := _HANDLERS.get(continuation.kind):
            handler(work, continuation)
            return True
        return _continue_run(work, continuation)
    except Exception as error:
        cause = blame(work, error)
        log.debug("%s of %r failed", continuation.kind, continuation.subject, exc_info=True)
        raise _SubjectFailed(continuation.subject, cause) from error


def _continue_run(work: UnitOfWork, continuation: Continuation) -> bool:
    run = stored_runs.find(work.connection, continuation.name)
    # After a restore, a job may belong to a run or a generation that the store has never seen.
    if run is None or run.generation != continuation.generation or run.state != State.RUNNING:
        return True
    if handler := _PREPARING.get(continuation.kind):
        handler(work, run, continuation)
    elif run.unprepared:
        return False
    elif run.verdict == State.CANCELLED and continuation.kind is not Kind.CANCEL_RUN:
        runs.end_if_fully_cancelled(work, run)
    else:
        _RUNNING[continuation.kind](work, run, continuation)
    return True


def _close_jobs(work: UnitOfWork) -> None:
    """Carries out `Effect.CLOSE`: has each ended job's duplicates, parent, run or schedule told."""
    ids, work.jobs_to_close = set(work.jobs_to_close), []
    ended = jobs.close_if_ended(work.connection, ids)
    standalone = [job.id for job in ended if job.run_id is None and job.schedule is None]
    keys.note_ended(work, standalone)
    children.jobs_ended(work, standalone)
    by_run = collections.defaultdict(list)
    for job in ended:
        if job.run_id is not None and job.step is not None:
            by_run[job.run_id, job.generation].append(steps.EndedJob.of(job))
        elif job.schedule is not None:
            runs.note_tick_ended(work, job.schedule, job.tick)
    work.todo += [
        Continuation(
            subject=subject(RUN, run_id),
            kind=Kind.COUNT_ENDED_JOBS,
            generation=generation,
            data=codec.encode(chunk),
        )
        for (run_id, generation), its_jobs in by_run.items()
        for chunk in chunks(its_jobs, work.budget.slice_rows)
    ]
