"""Records what the tracker has read. Records apply in any order, any number of times."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from broker_sched.engine import admission
from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model.rank import Rank
from broker_sched.model.states import State
from broker_sched.model.transitions import PUBLISH, REPORTED
from broker_sched.protocol.events import Event
from broker_sched.protocol.message import Message
from broker_sched.store.queries import jobs
from broker_sched.store.rows import Copy, DeadLetter, PendingJob, Report

Record = Copy | Report | DeadLetter | PendingJob | Message
"""A `PendingJob` is to be admitted, and a `Message` is a reply to be sent with the commit."""


def record(work: UnitOfWork, records: Sequence[Record]) -> None:
    by_kind: dict[type, list[Any]] = defaultdict(list)
    for each in records:
        by_kind[type(each)].append(each)
    reports: list[Report] = by_kind[Report]
    letters: list[DeadLetter] = by_kind[DeadLetter]

    # Counted first, while the rows still show what was committed before.
    ends = [report for report in reports if report.event.finished_at is not None]
    work.ended_by_workers += _not_yet_counted(work, ends)
    # A worker's own dead letter has no error, and is counted through its event.
    from_broker = [letter for letter in letters if letter.event.error is not None]
    work.ended_by_server += _not_yet_counted(work, from_broker)

    apply(work, PUBLISH, by_kind[Copy])
    _apply_reports(work, [*reports, *letters])
    jobs.add_failed_attempts(work.connection, [end for end in ends if _is_failure(end.event)])
    jobs.keep_letters_if_failed(work.connection, letters)
    # Admission changes its jobs, and this transaction may be tried again.
    admission.admit(work, [copy.copy(job) for job in by_kind[PendingJob]])
    work.messages += by_kind[Message]


def _apply_reports(work: UnitOfWork, reports: Sequence[Report | DeadLetter]) -> None:
    by_state: dict[State, list[Report | DeadLetter]] = {state: [] for state in REPORTED}
    for report in reports:
        by_state[report.event.state].append(report)
    for state, alike in by_state.items():
        apply(work, REPORTED[state], alike)


def _is_failure(end: Event) -> bool:
    return end.reason is not None and end.state in (State.RETRYING, State.FAILED)


def _not_yet_counted(work: UnitOfWork, ends: Sequence[Report | DeadLetter]) -> list[Event]:
    """Leaves out the ends that were committed before. Only a redelivery can be one."""
    events = [end.event for end in ends if not end.is_redelivered]
    if len(events) == len(ends):
        return events
    redelivered = [end for end in ends if end.is_redelivered]
    rows = jobs.get(work.connection, {end.event.id for end in redelivered})
    ranks = {row.id: Rank(row.generation, row.attempt, row.phase) for row in rows}
    retried = {end.event.id for end in redelivered if end.event.state is State.RETRYING}
    failures = jobs.recorded_failures(work.connection, retried)
    for end in redelivered:
        event = end.event
        if event.state is State.RETRYING:
            # Another server may have recorded a later attempt first, so the rank proves nothing.
            is_new = (event.id, event.generation, event.attempt) not in failures
        else:
            rank = Rank(event.generation, event.attempt, end.phase)
            is_new = event.id not in ranks or ranks[event.id] < rank
        if is_new:
            events.append(event)
    return events
