"""Changes the state of jobs. No other code does.

`model.transitions` says which changes exist and what follows from each. `apply` carries one out,
and `apply_reported` carries out those that the broker and the workers report.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from broker_sched.engine import release
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model.continuation import Kind, of_job
from broker_sched.model.outcome import EXPIRED, Outcome
from broker_sched.model.states import State
from broker_sched.model.transitions import EXPIRE, PUBLISH, REPORTED, Effect, Transition
from broker_sched.protocol.events import Event
from broker_sched.store.queries import job_states, journals, permits
from broker_sched.store.rows import Copy, DeadLetter, PendingJob, Report

Jobs = Sequence[str] | Sequence[PendingJob]
"""The ids of stored jobs, or whole jobs."""

_NO_OUTCOME = Outcome()


class IllegalTransition(Exception):
    """The engine tried a transition from a state that the table does not allow. It is a bug."""


@dataclass
class _Changed:
    """The jobs that a transition has changed, in the forms that its effects need."""

    pending: Sequence[PendingJob] = ()
    events: Sequence[Event] = ()
    properties: Sequence[bytes | None] = ()
    """For each event that the server made, the stored AMQP properties of its job."""


def apply(
    work: UnitOfWork, transition: Transition, jobs: Jobs, outcome: Outcome = _NO_OUTCOME
) -> None:
    """Moves jobs along a transition, and carries out its effects.

    `outcome` is the reason and error, or the result, of an end that the server decides.
    """
    if not jobs:
        return
    if Effect.ADVANCE in transition.effects:
        _advance(work, transition, jobs)
    else:
        _take_effect(work, transition, _write(work, transition, jobs, outcome))


def apply_reported(
    work: UnitOfWork, copies: Sequence[Copy], reports: Sequence[Report | DeadLetter]
) -> None:
    """Like `apply`, for `PUBLISH` and the transitions that the reports stand for, in one write."""
    job_states.record(work.connection, PUBLISH, copies, reports, work.now)
    # Also the reports that came too late for the row: their attempts have ended too.
    by_state: dict[State, list[Event]] = defaultdict(list)
    for report in reports:
        by_state[report.event.state].append(report.event)
    for state, events in by_state.items():
        _take_effect(work, REPORTED[state], _Changed(events=events))


def _take_effect(work: UnitOfWork, transition: Transition, changed: _Changed) -> None:
    effects = transition.effects
    if Effect.SEND in effects:
        work.messages += [release.job_message(work, job) for job in changed.pending]
    if Effect.UPDATE_PERMITS in effects:
        update_permits(work, [event for event in changed.events if event.granted])
    if Effect.END_TURN in effects:
        work.changed_queues.update(event.queue for event in changed.events if event.admitted)
    if Effect.END_WAITS in effects:
        work.todo += [of_job(Kind.END_WAITS, job.id) for job in changed.pending]
    if Effect.REPLY in effects:
        for event, properties in zip(changed.events, changed.properties, strict=True):
            release.reply(work, event, properties)
    if Effect.OBSERVE in effects:
        work.ended_by_server += changed.events
    if Effect.WAKE_WAITERS in effects:
        work.finished_ids += [event.id for event in changed.events]
    if Effect.CLOSE in effects:
        # Closing may end further jobs, so `follow_up.finish` does it in a loop, not by recursion.
        # A job that never passed through the server has no run, schedule or key to close.
        work.jobs_to_close += [event.id for event in changed.events if event.admitted]


def _advance(work: UnitOfWork, transition: Transition, jobs: Sequence[Any]) -> None:
    """Takes each job as far as it can go now. Only the state in which it stops is stored."""
    # Or a job that goes back to an earlier wait could wait for the very permit that it holds.
    fair = [job for job in jobs if (job.fair_key or job.turn is not None) and not job.is_new]
    release.give_back_permits(work, [job for job in fair if not (job.has_permits or job.has_turn)])
    _spare_started_functions(work, jobs)
    groups: dict[Transition, list[PendingJob]] = defaultdict(list)
    for job in jobs:
        _check_source(transition, job)
        job.state = transition.target
        release.prepare(job)
        groups[release.next_transition(job, work.now)].append(job)
    for following, group in groups.items():
        apply(work, following, group, EXPIRED if following is EXPIRE else _NO_OUTCOME)


def _spare_started_functions(work: UnitOfWork, jobs: Sequence[PendingJob]) -> None:
    """A durable function expires only before its first start, also if it has not waited since."""
    overdue = {job.id: job for job in jobs if (job.expires_at or math.inf) <= work.now}
    for job_id in journals.generations_of_started(work.connection, overdue):
        job = overdue[job_id]
        job.expires_at, job.suspension = None, job.suspension or b""


def _write(
    work: UnitOfWork, transition: Transition, jobs: Sequence[Any], outcome: Outcome
) -> _Changed:
    """Stores the new state, with the guard that suits the form in which the jobs came."""
    work.budget.spend(len(jobs))
    match jobs[0]:
        case PendingJob() if transition.target.is_final:
            for job in jobs:
                job.state = job.state or State.WAITING
            job_states.save(work.connection, jobs)
            return _update(work, transition, [job.id for job in jobs], outcome)
        case PendingJob():
            return _save(work, transition, jobs)
        case _:
            return _update(work, transition, jobs, outcome)


def _save(work: UnitOfWork, transition: Transition, jobs: Sequence[PendingJob]) -> _Changed:
    """Writes whole jobs. Some effects are columns of the row, so they come before the write."""
    sets_timer = Effect.SET_TIMER in transition.effects
    joins_wait_queue = Effect.JOIN_WAIT_QUEUE in transition.effects
    released_at = work.now if Effect.SEND in transition.effects else None
    for job in jobs:
        _check_source(transition, job)
        job.state = transition.target
        job.released_at = released_at
        work.budget.spend(0, len(job.body or b""))
        if sets_timer:
            release.set_timer(work, job)
        if joins_wait_queue:
            release.join_wait_queue(work, job)
    if Effect.DRAW_TURN in transition.effects:
        release.draw_turns(work, jobs)
    job_states.save(work.connection, jobs)
    return _Changed(pending=jobs)


def _update(
    work: UnitOfWork, transition: Transition, ids: Sequence[str], outcome: Outcome
) -> _Changed:
    """Changes stored jobs by id. One that is in none of the source states stays as it is."""
    rows = job_states.update_if_in_source_state(work.connection, transition, ids, outcome, work.now)
    work.budget.spend(0, sum(row.size for row in rows))
    events = [
        Event(
            id=row.id,
            state=transition.target,
            queue=row.queue,
            task=row.task,
            generation=row.generation,
            attempt=row.attempt,
            finished_at=work.now,
            result=outcome.result,
            reason=outcome.reason,
            error=outcome.error,
            admitted=True,
            granted=True,
            traceparent=row.traceparent,
        )
        for row in rows
    ]
    return _Changed(events=events, properties=[row.properties for row in rows])


def _check_source(transition: Transition, job: PendingJob) -> None:
    """A job that was not read from its row has no state to check. Its maker has done that."""
    if job.state is not None and job.state not in transition.sources:
        raise IllegalTransition(f"cannot {transition.name} job {job.id!r}, which is {job.state}")


def update_permits(work: UnitOfWork, events: Sequence[Event]) -> None:
    """A rate permit frees one period after its attempt starts, and any other when that ends."""
    started = {(e.id, e.generation, e.attempt) for e in events if e.started_at is not None}
    ended = {(e.id, e.generation, e.attempt) for e in events if e.finished_at is not None}
    freed, timed = [], []
    for permit in permits.held_without_timer(work.connection, {event.id for event in events}):
        attempt = permit.job_id, permit.generation, permit.attempt
        if permit.period is not None and attempt in started:
            # Counted from now, which is never too early, whatever the worker's clock says.
            timed.append((permit, work.wake_clock_at(work.now + permit.period)))
        elif attempt in ended:
            freed.append(permit)
            work.note_changed_limit(permit.key)
    permits.free(work.connection, freed)
    permits.free_at(work.connection, timed)
