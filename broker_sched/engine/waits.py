"""Ends the waits of a suspended durable function, and then lets it go on.

A signal does that at once. Whatever else may end a wait adds the continuation `END_WAITS`, which
outlasts a crash: the suspension itself, an entry that it has overtaken, a child's end, a cancel and
the clock.
"""

import math

import msgspec

from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork, concurrent
from broker_sched.model import codec
from broker_sched.model.continuation import Continuation, Kind, of_job
from broker_sched.model.errors import JobNotFound, RequestFailed
from broker_sched.model.journal import (
    CHILDREN,
    MOST_PENDING_SIGNALS,
    EntryKind,
    Suspension,
    read_suspension,
)
from broker_sched.model.outcome import Error, Outcome
from broker_sched.model.states import State
from broker_sched.model.transitions import WAKE
from broker_sched.protocol.requests import SignalJob, Signalled
from broker_sched.store.queries import entries, jobs, journals, signals, timers, workers
from broker_sched.store.queries.journals import Journal
from broker_sched.store.sql import Row

_SECONDS_FOR_ENTRIES = 30
"""How long entries may be behind their suspension. After that the function repeats their steps."""
_SECONDS_OF_SIGNAL_IDS = 7 * 86_400
_AT_ONCE = -math.inf


def end(work: UnitOfWork, continuation: Continuation) -> None:
    _end(work, continuation.name)


def _end(work: UnitOfWork, job_id: str, locked: Journal | None = None) -> None:
    for job in jobs.load(work.connection, [job_id]):
        if job.state is not State.WAITING or not job.suspension:
            return
        journal = locked or journals.lock(work.connection, [job.id]).get(job.id)
        due_at = _next_look(work, journal, read_suspension(job.suspension))
        if due_at <= work.now:
            job.suspension = b""
            apply(work, WAKE, [job])
        elif due_at not in (math.inf, job.due_at):
            timers.set_due_at(work.connection, [job.id], work.wake_clock_at(due_at))


def _next_look(work: UnitOfWork, journal: Journal | None, suspension: Suspension) -> float:
    """Ends the waits that are over. Returns when the function goes on, if nothing else happens."""
    if journal is None or journal.stretch != suspension.stretch:
        return _AT_ONCE
    is_new = journal.is_open
    if is_new:
        stored = entries.count_from(work.connection, journal.seq, journal.length)
        if journal.length + stored < suspension.length:
            return (journal.suspended_at or 0) + _SECONDS_FOR_ENTRIES
        journal.is_open, journal.length = False, suspension.length
        journals.save(work.connection, [journal])
    if journal.cancelled_in >= journal.generation and not suspension.saw_cancel:
        return _AT_ONCE
    awaited = entries.at(work.connection, journal.seq, suspension.awaited)
    children = [entry.position for entry in awaited if entry.kind in CHILDREN]
    if is_new and children:
        work.todo.append(of_job(Kind.START_CHILDREN, journal.job_id, cursor=min(children)))
    return min((_end_if_over(work, journal, entry) for entry in awaited), default=_AT_ONCE)


def _end_if_over(work: UnitOfWork, journal: Journal, entry: Row) -> float:
    """Returns the time at which a wait ends by itself, which is past if it is over."""
    connection = work.connection
    if entry.kind in CHILDREN:
        return math.inf if entries.has_open_child_like(connection, entry) else _AT_ONCE
    if entry.kind == EntryKind.START_OVER:
        journal.first = entry.position
        journals.save(connection, [journal])
        work.todo.append(of_job(Kind.FORGET_ENTRIES, journal.job_id))
    if entry.finished_at is not None:
        return _AT_ONCE
    due_at: float = math.inf if entry.due_at is None else entry.due_at
    outcome = Outcome()
    if entry.kind == EntryKind.SIGNAL:
        signal = signals.oldest_pending(connection, journal.seq, entry.name)
        if signal is not None and signal.at <= due_at:  # A later one stays for the next wait.
            signals.take(connection, signal)
            outcome.result, due_at = msgspec.Raw(signal.payload), _AT_ONCE
        else:
            outcome.error = Error("SignalTimeout", "no signal came in time")
    if due_at <= work.now and entry.kind == EntryKind.STEP:
        entries.end_backoff(connection, entry, work.now)
    elif due_at <= work.now:
        entries.end(connection, [(entry, outcome)], work.now)
    return due_at


def forget_entries(work: UnitOfWork, continuation: Continuation) -> None:
    """Removes what a function no longer needs since it has started over."""
    if (journal := journals.find(work.connection, continuation.name)) is None:
        return
    most, long_ago = 4 * work.budget.slice_rows, work.now - _SECONDS_OF_SIGNAL_IDS
    counts = (
        entries.remove_some_before(work.connection, journal.seq, journal.first, most),
        signals.remove_some_taken_before(work.connection, journal.seq, long_ago, most),
    )
    work.budget.spend(sum(counts))
    if most in counts:
        work.todo.append(continuation)


@concurrent
def signal(work: UnitOfWork, params: SignalJob) -> Signalled:
    """Stores a signal for the next wait of its name."""
    connection, payload = work.connection, codec.encode(params.payload)
    codec.check_limits(payload, "signal's payload", work.max_job_size)
    if (job := jobs.find(connection, params, locks=True)) is None:
        what = repr(params.id) if params.id else f"of task {params.task!r} with key {params.key!r}"
        raise JobNotFound(f"there is no job {what}")
    journal = journals.lock_or_add(connection, [job.id])[job.id]
    if params.signal_id and signals.has_id(connection, journal.seq, params.signal_id):
        return Signalled(job.id, is_repeat=True)
    if State(job.state).is_final:
        raise RequestFailed(f"job {job.id!r} is {job.state}, and takes no signal", "conflict")
    if journal.stretch is None:
        _refuse_plain_task(work, job.id)
    if sum(signals.count_pending(connection, journal.seq).values()) >= MOST_PENDING_SIGNALS:
        cause = f"job {job.id!r} has {MOST_PENDING_SIGNALS:,} signals that it has not taken yet"
        raise RequestFailed(cause, "conflict")
    signals.add(connection, journal.seq, params.name, params.signal_id, payload, work.now)
    if job.state == State.WAITING:  # Else it finds the signal when it is suspended.
        _end(work, job.id, journal)
    return Signalled(job.id, is_repeat=False)


def _refuse_plain_task(work: UnitOfWork, job_id: str) -> None:
    """Only its workers know what a job's task is. With none of them there, the signal is kept."""
    (job,) = jobs.outcomes(work.connection, [job_id])
    fleet = [beat for beat in workers.live(work.connection, work.now) if job.task in beat.tasks]
    if fleet and not any(job.task in beat.durable for beat in fleet):
        cause = f"job {job_id!r} takes no signal, since {job.task!r} is no durable function"
        raise RequestFailed(cause, "conflict")
