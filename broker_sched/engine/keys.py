"""Decides which submits of a key become jobs, and makes the others lead to those.

A job gives up its key only when a submit finds that it has passed the point until which it holds
it. Nothing has to happen at that point itself, so no crash can leave a key held.

While a job is with the broker or a worker, the server hears late how far it has come. A duplicate
is then **unsure**: it leads to the job for now, and the last one is kept whole, as the job's
**spare**. If the job's report shows that it had passed its point by then, the spare becomes a job.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import msgspec

from broker_sched.amqp.forwarding import pack_properties, unpack_properties
from broker_sched.engine import notices, release
from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model.continuation import JOB, Continuation, Kind, subject
from broker_sched.model.job import with_id
from broker_sched.model.keys import Point
from broker_sched.model.outcome import Error
from broker_sched.model.rank import Rank, phase_of_restart
from broker_sched.model.states import State
from broker_sched.model.transitions import AMEND, IN_THE_STORE, WAKE
from broker_sched.protocol.events import Event
from broker_sched.store.queries import jobs, journals, keys, labels, workers
from broker_sched.store.queries.keys import Hold, Spare
from broker_sched.store.rows import DeadLetter, PendingJob, Report
from broker_sched.store.sql import Row

_FIRST_ADMISSION = Rank(1, 1, phase_of_restart(1))
_CLOCK_MARGIN = 0.1
"""How far a worker's clock may be ahead, beyond what its heartbeats show."""


class _Duplicate(NamedTuple):
    """A submit whose key is taken, by another job or by the same one with another `reply_to`."""

    job: PendingJob
    holder_id: str
    is_unsure: bool = False


@dataclass
class _Holder:
    """The job that holds a key, as the submits of one batch change it."""

    hold: Hold
    reached: Point
    is_exact: bool
    """Whether it is only a row, so that it cannot have come further than the server knows."""
    submitted_at: float
    address: bytes | None
    arrival: PendingJob | None = None
    """The job itself, if it has come in this batch."""
    latest: PendingJob | None = None
    """If it is debounced, the submit of this batch whose arguments it is to get."""
    spare: PendingJob | None = None

    @classmethod
    def of_row(cls, row: Row, hold: Hold | None, now: float) -> Self:
        hold = hold or Hold(row.id, row.task, row.key, Point.REMOVAL, row.submitted_at, row.id)
        is_exact = row.state in IN_THE_STORE
        will_expire = row.state != State.RUNNING and (row.expires_at or math.inf) <= now
        if State(row.state).is_final or will_expire:
            reached = Point.END
        elif row.attempt > 1 or row.started_at is not None or row.suspension is not None:
            reached = Point.START
        elif is_exact and (row.generation, row.attempt, row.phase) == _FIRST_ADMISSION:
            reached = Point.SUBMIT
        else:
            reached = Point.RELEASE
        return cls(hold, reached, is_exact, row.submitted_at, address_of(row))

    @classmethod
    def of_arrival(cls, job: PendingJob, *, is_over: bool) -> Self:
        hold = Hold(job.id, str(job.task), str(job.key), job.held_until, job.submitted_at, job.id)
        reached = Point.END if is_over else Point.SUBMIT
        return cls(hold, reached, True, job.submitted_at, address_of(job), arrival=job)

    def keeps_key_from(self, job: PendingJob) -> bool:
        """The shorter of the two holds counts, so that a change of the code shows at once."""
        self.hold = self.hold._replace(until=min(self.hold.until, job.held_until))
        return self.reached < self.hold.until

    def take(self, job: PendingJob) -> _Duplicate:
        is_unsure = not self.is_exact and self.hold.until < Point.REMOVAL
        is_latest = (job.submitted_at, job.id) > (self.hold.latest_at, self.hold.latest_id)
        if is_unsure:
            self.spare = job
        elif self.hold.until == Point.RELEASE and is_latest:
            self.latest = job
            self.hold = self.hold._replace(latest_at=job.submitted_at, latest_id=job.id)
        return _Duplicate(job, self.hold.job_id, is_unsure)


class Sorting:
    """Sorts arrivals into `originals`, which are to be admitted, and duplicates."""

    def __init__(self, work: UnitOfWork, arrivals: Sequence[PendingJob]) -> None:
        self.originals: list[PendingJob] = []
        self._work = work
        self._duplicates: list[_Duplicate] = []
        self._former_holders: list[_Holder] = []

        keyed = [job for job in arrivals if job.key is not None]
        temporary = [job for job in keyed if job.held_until < Point.REMOVAL]
        self.cancelled = notices.cancelled_among(work, temporary)
        """Found now, since such a job is stored without its key."""
        rows = keys.holders(work.connection, {str(job.key) for job in keyed})
        ids = {job.id for job in keyed}
        self._stored_holds = keys.holds(work.connection, ids | {row.id for row in rows})
        self._holders = {
            (row.task, row.key): _Holder.of_row(row, self._stored_holds.get(row.id), work.now)
            for row in rows
        }
        self._note_started_functions()
        self._had_key = set(self._stored_holds)
        self._aliases = {row.id: row.job_id for row in keys.aliases_of(work.connection, ids)}
        for job in arrivals:
            if job.key is None:
                self.originals.append(job)
            else:
                self._sort(job)

    def _note_started_functions(self) -> None:
        """A job that is handed back looks unstarted, but a durable function keeps its steps."""
        unstarted = {
            each.hold.job_id: each
            for each in self._holders.values()
            if each.reached < Point.START == each.hold.until
        }
        for job_id in journals.generations_of_started(self._work.connection, unstarted):
            unstarted[job_id].reached = Point.START

    def _sort(self, job: PendingJob) -> None:
        holder = self._holders.get((job.task, job.key))
        if job.id in self._aliases:  # A repeat must not count as a new submit.
            self._duplicates.append(_Duplicate(job, self._aliases[job.id]))
        elif holder is not None and holder.hold.job_id == job.id:
            self.originals.append(job)
            if holder.address != address_of(job):
                self._duplicates.append(_Duplicate(job, job.id))
        elif job.id in self._had_key:
            return
        elif job.id in self.cancelled:  # It ends at once, and must lend its arguments to no job.
            self._former_holders.append(_Holder.of_arrival(job, is_over=True))
            self._had_key.add(job.id)
            self.originals.append(job)
        elif holder is not None and holder.keeps_key_from(job):
            self._duplicates.append(holder.take(job))
            self._aliases[job.id] = holder.hold.job_id
        else:
            if holder is not None:
                self._former_holders.append(holder)
                self._had_key.add(holder.hold.job_id)
            is_over = (job.expires_at or math.inf) <= self._work.now
            self._holders[job.task, job.key] = _Holder.of_arrival(job, is_over=is_over)
            self.originals.append(job)

    def update_holders(self) -> None:
        """Comes before the originals are written, which may need a key that this frees."""
        connection = self._work.connection
        keys.free(connection, [each.hold.job_id for each in self._former_holders])
        for holder in self._former_holders:
            if holder.arrival is not None:
                holder.arrival.key = None
        holders = [*self._former_holders, *self._holders.values()]
        holds = (each.hold for each in holders if each.hold.until < Point.REMOVAL)
        keys.save_holds(connection, [h for h in holds if h != self._stored_holds.get(h.job_id)])
        spares = {each.hold.job_id: each.spare for each in holders if each.spare}
        keys.save_spares(connection, spares, self._work.now)

        debounced = {each.hold.job_id: each for each in holders if each.latest}
        stored = jobs.load(connection, [k for k, each in debounced.items() if not each.arrival])
        places = {job.id: _place_of(job) for job in stored if job.turn is not None}
        for job in [*stored, *(each.arrival for each in debounced.values() if each.arrival)]:
            _debounce(job, debounced[job.id])
        labels.remove(connection, [job.id for job in stored])
        # A job that is due keeps its turn, or submits could put it off beyond `debounce_max`.
        now = self._work.now
        staying = {
            job.id
            for job in stored
            if places.get(job.id) == _place_of(job)
            and (job.run_at or 0) <= now < (job.expires_at or math.inf)
        }
        apply(self._work, AMEND, [job for job in stored if job.id in staying])
        apply(self._work, WAKE, [job for job in stored if job.id not in staying])

    def link_duplicates(self) -> None:
        """Makes each duplicate's id and `reply_to` lead to the job that holds its key."""
        work, aliases, addresses = self._work, [], []
        for job, holder_id, is_unsure in self._duplicates:
            heard_at = work.now if is_unsure else None
            if job.id != holder_id:
                aliases.append((job.id, holder_id, heard_at))
            if address := address_of(job):
                addresses.append((holder_id, address, heard_at))
        keys.add_aliases(work.connection, aliases)
        keys.add_reply_addresses(work.connection, addresses)
        work.finished_ids += [row[0] for row in aliases]  # Who waits for it now knows its job.
        note_ended(work, {row[0] for row in addresses})


def _place_of(job: PendingJob) -> tuple[object, ...]:
    return job.queue, job.priority, job.fair_key, job.needs


def _debounce(job: PendingJob, holder: _Holder) -> None:
    """Makes a job that of the latest submit. It keeps its own id and AMQP properties."""
    latest = holder.latest
    assert latest is not None
    for field in ("queue", "priority", "expires_at", "needs", "labels", "fair_key"):
        setattr(job, field, getattr(latest, field))
    job.due_at = None
    job.body = with_id(latest.body or b"", job.id)
    deadline = holder.submitted_at + (latest.debounce_max or math.inf)
    job.run_at = min(latest.run_at or latest.submitted_at, deadline)


def take_late_spares(
    work: UnitOfWork, reports: Sequence[Report], letters: Sequence[DeadLetter]
) -> list[tuple[Spare, float]]:
    """Settles the unsure duplicates of the jobs that have now reported passing their point.

    Returns the spares that may have come after it, each with that time by the server's clock.
    """
    released = [report for report in reports if report.event.admitted]
    dead = {letter.event.id for letter in letters if letter.event.admitted}
    ids = dead.union(report.event.id for report in released)
    spares = {spare.holder_id: spare for spare in keys.spares(work.connection, ids)}
    if not spares:
        return []
    skews = workers.clock_skews(work.connection, {report.worker for report in released})
    passed: dict[str, float] = {}
    for report in released:
        spare = spares.get(report.event.id)
        if spare and (at := _time_of_passing(report.event, spare.until)) is not None:
            # Too early a time costs one more job, and too late a time would lose one.
            at -= max(skews.get(report.worker, 0), 0) + _CLOCK_MARGIN
            passed[spare.holder_id] = min(at, passed.get(spare.holder_id, at))
    # A dead letter that has overtaken its report ends the job, and does not say when.
    passed = dict.fromkeys(dead & spares.keys(), 0.0) | passed
    keys.drop_spares(work.connection, passed)
    late = [(spares[each], at) for each, at in passed.items() if spares[each].heard_at >= at]
    for spare, _ in late:
        keys.unlink(work.connection, spare, address_of(spare.job))
    return late


def _time_of_passing(event: Event, point: int) -> float | None:
    if point <= Point.START and event.started_at is not None:
        return event.started_at
    return event.finished_at if event.state.is_final else None


def follow_spares(work: UnitOfWork, late: Sequence[tuple[Spare, float]]) -> None:
    """Makes the other late duplicates lead to where their spare now does, once it is admitted."""
    links = keys.aliases_of(work.connection, [spare.job.id for spare, _ in late])
    holders = {row.id: row.job_id for row in links}
    targets = [holders.get(spare.job.id, spare.job.id) for spare, _ in late]
    for (spare, since), target in zip(late, targets, strict=True):
        keys.move_duplicates(work.connection, spare.holder_id, since, target)
        work.finished_ids.append(spare.holder_id)  # Who waits for one of them must look again.
    note_ended(work, targets)


def note_ended(work: UnitOfWork, ids: Collection[str]) -> None:
    """Has those answered who submitted the key of one of these jobs again, if it has ended."""
    work.todo += [
        Continuation(subject=subject(JOB, job_id), kind=Kind.ANSWER_DUPLICATES)
        for job_id in keys.with_reply_addresses(work.connection, ids)
    ]


def answer_duplicates(work: UnitOfWork, continuation: Continuation) -> None:
    if (row := keys.outcome_if_ended(work.connection, continuation.name)) is None:
        return
    event = Event(
        id=row.id,
        state=State(row.state),
        queue="",
        result=msgspec.Raw(row.result or b""),
        reason=row.reason,
        error=row.error and msgspec.json.decode(row.error, type=Error),
    )
    most = min(work.budget.slice_rows, 1 + work.budget.slice_bytes // (1 + len(event.result)))
    addresses = keys.take_reply_addresses(work.connection, row.id, most)
    for address in addresses:
        release.reply(work, event, address)
    work.budget.spend(len(addresses), len(addresses) * len(event.result))
    if len(addresses) == most:
        work.todo.append(continuation)


def address_of(job: PendingJob | Row) -> bytes | None:
    """The job's `reply_to` and `correlation_id`, packed, if it asks for a reply."""
    if not job.properties:
        return None
    request = unpack_properties(job.properties)
    if not request.reply_to:
        return None
    return pack_properties({"reply_to": request.reply_to, "correlation_id": request.correlation_id})
