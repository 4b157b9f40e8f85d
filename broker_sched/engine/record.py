"""Records what the tracker has read. Records apply in any order, any number of times."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from broker_sched.engine import admission, journals
from broker_sched.engine.transitions import apply_reported
from broker_sched.engine.unit_of_work import UnitOfWork, concurrent
from broker_sched.model.journal import Checkpoint
from broker_sched.model.rank import Rank
from broker_sched.model.states import State
from broker_sched.model.transitions import may_replace
from broker_sched.protocol.events import Event
from broker_sched.protocol.message import Message
from broker_sched.store.queries import job_logs, jobs
from broker_sched.store.rows import Copy, DeadLetter, PendingJob, Report

Record = Copy | Report | DeadLetter | PendingJob | Checkpoint | Message
"""A `PendingJob` is to be admitted, and a `Message` is a reply to be sent with the commit."""


@concurrent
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

    handed_back = [report for report in reports if report.event.state is State.QUEUED]
    job_logs.note_interruptions(work.connection, handed_back)
    apply_reported(work, by_kind[Copy], [*reports, *letters])
    job_logs.add(work.connection, reports)
    jobs.add_failed_attempts(work.connection, [end for end in ends if _is_failure(end.event)])
    jobs.keep_letters_if_failed(work.connection, letters)
    admission.admit_late_duplicates(work, reports, letters)
    # Admission changes its jobs, and this transaction may be tried again.
    admission.admit(work, [copy.copy(job) for job in by_kind[PendingJob]])
    journals.add_entries(work, by_kind[Checkpoint])
    work.messages += by_kind[Message]


def _is_failure(end: Event) -> bool:
    return end.reason is not None and end.state in (State.RETRYING, State.FAILED)


def _not_yet_counted(work: UnitOfWork, ends: Sequence[Report | DeadLetter]) -> list[Event]:
    """Leaves out the ends of attempts that were counted before.

    A message may come twice, and after a fault so may the attempt itself.
    """
    rows = jobs.get_if_ended(work.connection, {end.event.id for end in ends})
    known = {r.id: (State(r.state), Rank(r.generation, r.attempt, r.phase)) for r in rows}
    retried = {end.event.id for end in ends if end.event.state is State.RETRYING}
    failures = jobs.recorded_failures(work.connection, retried)
    events = []
    for end in ends:
        event = end.event
        if event.state is State.RETRYING:
            # A later attempt may have been recorded first, so the rank proves nothing.
            attempt = event.id, event.generation, event.attempt
            if attempt not in failures:
                failures.add(attempt)
                events.append(event)
        elif event.id not in known or may_replace(*known[event.id], end.rank):
            known[event.id] = event.state, end.rank
            events.append(event)
    return events
