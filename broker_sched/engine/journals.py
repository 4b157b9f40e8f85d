"""Gives a durable function's journal to one stretch at a time, and records what that adds.

A message may come twice, and a worker may go on after the broker has given its job to another. So
a stretch claims the journal before its first step, and the entries of any other are refused.
"""

import re
from collections.abc import Collection, Sequence

from broker_sched.engine import notices
from broker_sched.engine.transitions import update_permits
from broker_sched.engine.unit_of_work import UnitOfWork, concurrent
from broker_sched.model.continuation import Kind, of_job
from broker_sched.model.journal import (
    Answer,
    Checkpoint,
    Claim,
    EntryKind,
    Grant,
    read_suspension,
)
from broker_sched.model.rank import Rank, has_ended, phase_of_restart, restarts_in
from broker_sched.model.states import State
from broker_sched.model.transitions import IN_THE_STORE
from broker_sched.protocol.events import Event
from broker_sched.protocol.notices import CANCEL_STRETCH, STOP_STRETCH, STRETCH, Notice
from broker_sched.store.queries import entries, jobs, journals
from broker_sched.store.queries.journals import Journal
from broker_sched.store.rows import PendingJob
from broker_sched.store.sql import Row

_PAGES_IN_AN_ANSWER = 8
_CAUSED_BY_STEP = re.compile(rb"StepFailed|SignalTimeout")
"""The traceback names it too if the function has raised another error from it."""


@concurrent
def claim(work: UnitOfWork, claims: Sequence[Claim], *, is_caught_up: bool) -> list[Grant]:
    """`is_caught_up` says that all which the broker had confirmed before the claims is recorded."""
    ids = {each.id for each in claims}
    held = journals.lock_or_add(work.connection, ids)
    rows = {row.id: row for row in jobs.get(work.connection, ids)}
    grants, pages = [], 0
    for each in claims:
        journal = held[each.id]
        grant = Grant(_judge(each, journal, rows.get(each.id), is_caught_up))
        if grant.answer is Answer.GRANTED:
            if journal.stretch != each.stretch:
                _hand_over(work, journal, each)
            grant.first, grant.length = journal.first, journal.length
            grant.is_cancelled = journal.cancelled_in >= each.generation
            if journal.length > journal.first and pages < _PAGES_IN_AN_ANSWER:
                grant.entries = entries.page(work.connection, journal.seq, journal.first)
                pages += 1
        elif grant.answer is Answer.STALE and journal.is_open:
            # A classic queue delivers before it stores, so a killed broker may have lost the
            # holder's message. This one was then its publisher's second try. See `rescue`.
            journal.duplicate_at = journal.duplicate_at or work.now
        grants.append(grant)
    journals.save(work.connection, held.values())
    return grants


def _judge(claim: Claim, journal: Journal, job: Row | None, is_caught_up: bool) -> Answer:
    """A message is stale only if something else surely carries the job on.

    A row that is queued or retrying proves nothing: its worker may have died after the event and
    before the message.
    """
    rank = Rank(claim.generation, claim.attempt, phase_of_restart(claim.restarts))
    if journal.stretch == claim.stretch:  # The answer was lost.
        return Answer.GRANTED
    if job is not None and job.generation >= claim.generation:
        is_in_store = job.state in IN_THE_STORE and _rank_of(job) >= rank
        if job.generation > claim.generation or _is_over(job) or is_in_store:
            return Answer.STALE
        if job.state == State.CANCELLED and journal.stretch is None:
            return Answer.CANCELLED
    if rank <= journal.rank:  # The holder's own message would come back with a higher one.
        return Answer.STALE
    return Answer.UNSURE if journal.is_open and not is_caught_up else Answer.GRANTED


def _hand_over(work: UnitOfWork, journal: Journal, claim: Claim) -> None:
    if journal.is_open:
        journal.length = entries.cut_at_first_gap(work.connection, journal.seq, journal.length)
        notices.send(work, [Notice(STRETCH, str(journal.stretch), STOP_STRETCH)])
    if 0 < journal.generation < claim.generation:  # An operator has replayed the job.
        entries.void_for_replay(work.connection, journal.seq, journal.first)
    journal.stretch, journal.is_open, journal.suspended_at = claim.stretch, True, None
    journal.generation, journal.attempt = claim.generation, claim.attempt
    journal.restarts, journal.duplicate_at = claim.restarts, None


def add_entries(work: UnitOfWork, checkpoints: Sequence[Checkpoint]) -> None:
    held = journals.lock(work.connection, {each.id for each in checkpoints})
    accepted = [
        (journal, each.entry)
        for each in checkpoints
        if (journal := held.get(each.id)) and journal.is_open and journal.stretch == each.stretch
    ]
    entries.add(work.connection, [(journal.seq, entry) for journal, entry in accepted])
    overtaken = {journal.job_id for journal, _ in accepted if journal.suspended_at is not None}
    work.todo += [of_job(Kind.END_WAITS, job_id) for job_id in overtaken]


def without_stale_suspensions(work: UnitOfWork, arrivals: Sequence[PendingJob]) -> list[PendingJob]:
    """Ends the stretches that have come to a wait. Each does so once, if it holds its journal."""
    ids = {job.id for job in arrivals if job.suspension}
    if not ids:
        return list(arrivals)
    rows = {row.id: row for row in jobs.lock(work.connection, ids)}
    held = journals.lock(work.connection, ids)
    kept = [
        job
        for job in arrivals
        if not job.suspension or _suspend(work, job, held.get(job.id), rows.get(job.id))
    ]
    journals.save(work.connection, held.values())
    return kept


def _suspend(work: UnitOfWork, job: PendingJob, journal: Journal | None, row: Row | None) -> bool:
    """Says whether the job is to be admitted."""
    started_with = job.rank._replace(phase=job.phase - phase_of_restart(1))
    if journal is not None and journal.stretch == read_suspension(job.suspension or b"").stretch:
        if journal.suspended_at is not None:
            return False
        journal.suspended_at = work.now
    elif journal is not None and journal.rank >= started_with:
        return False
    # Else a restored database has forgotten the claim, and `waits.end` lets the job go on at once.
    # A duplicate's retry may have got permits too, and is stale from now on.
    update_permits(
        work,
        [
            Event(
                job.id,
                State.WAITING,
                job.queue,
                None,
                job.generation,
                attempt,
                started_at=work.now,
                finished_at=work.now,
            )
            for attempt in {job.attempt, job.attempt if row is None else row.attempt}
        ],
    )
    if row is not None and row.fair_key is not None:
        work.changed_queues.add(job.queue)
    if row is not None and row.generation == job.generation and _rank_of(row) >= job.rank:
        if _is_over(row):
            return False
        # A duplicate has been handed back or retried meanwhile. This makes it stale.
        job.attempt = row.attempt + has_ended(row.phase)
        job.phase = phase_of_restart(1 if has_ended(row.phase) else restarts_in(row.phase) + 1)
    return True


def request_cancels(work: UnitOfWork, ids: Collection[str]) -> set[str]:
    """Tells the started durable functions among these jobs of their cancel, and returns their ids.

    They end by themselves, once they have cleaned up.
    """
    generations = journals.generations_of_started(work.connection, ids)
    held = journals.lock(work.connection, generations).values()
    new = [journal for journal in held if journal.cancelled_in < generations[journal.job_id]]
    for journal in new:
        journal.cancelled_in = generations[journal.job_id]
        work.todo.append(of_job(Kind.CANCEL_CHILDREN, journal.job_id, cursor=journal.length))
    journals.save(work.connection, new)
    running = [journal for journal in new if journal.is_open]
    notices.send(work, [Notice(STRETCH, str(each.stretch), CANCEL_STRETCH) for each in running])
    return set(generations)


def why_no_replay(work: UnitOfWork, ids: Collection[str]) -> dict[str, str]:
    """By id, the durable functions that have cleaned up after the trouble which ended them."""
    causes = {}
    started = journals.generations_of_started(work.connection, ids)
    for job in jobs.outcomes(work.connection, started):
        journal = journals.find(work.connection, job.id)
        assert journal is not None
        where = work.connection, journal.seq, journal.first
        if entries.last_troubles(*where) or not (trouble := entries.latest_trouble(*where)):
            continue
        if trouble.kind == EntryKind.CANCEL and job.state == State.CANCELLED:
            causes[job.id] = "its cancel"
        elif _CAUSED_BY_STEP.search(job.error or b""):
            causes[job.id] = f"the failure of step {trouble.name!r}"
    return {
        job_id: f"job {job_id!r} has run further steps after {cause}, which may have undone its "
        "earlier ones: submit a new job instead"
        for job_id, cause in causes.items()
    }


def _rank_of(job: Row) -> Rank:
    return Rank(job.generation, job.attempt, job.phase)


def _is_over(job: Row) -> bool:
    return State(job.state).is_final and has_ended(job.phase)
