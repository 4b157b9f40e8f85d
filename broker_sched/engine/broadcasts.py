"""Makes a run of a broadcast, and moves on the shards that no worker will report on."""

from collections.abc import Iterable

from broker_sched.engine.resend import resend
from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import preparing
from broker_sched.engine.workflows.preparing import Plan
from broker_sched.model import broadcast
from broker_sched.model.job import Job
from broker_sched.model.outcome import CANCELLED, failure
from broker_sched.model.states import Reason, State
from broker_sched.model.transitions import CONFIRM_CANCEL, LOSE, LOSE_WORKER
from broker_sched.protocol.fleet import Heartbeat
from broker_sched.store.queries import jobs, lost_jobs
from broker_sched.store.queries.lost_jobs import Snapshot
from broker_sched.store.sql import ids_within

_ORPHANED = failure(Reason.LOST, "its worker stopped or went silent before it had finished this")


def plan(job: Job, fleet: Iterable[Heartbeat]) -> Plan:
    """A step for each worker that has the task, and the job's queue if it names one.

    With no such worker the plan has no steps. Raises `InvalidJob`.
    """
    inboxes = {
        beat.name: beat.inbox
        for beat in fleet
        if beat.inbox and job.task in beat.tasks and job.queue in (None, *beat.queues)
    }
    data = broadcast.as_workflow(job, inboxes)
    return preparing.plan(data) if inboxes else Plan(data, [])


def end_orphaned(work: UnitOfWork, snapshot: Snapshot) -> int:
    """Fails some shards whose worker is gone. Call it until it returns zero."""
    ids, count = _take_back(work, snapshot)
    jobs.begin_next_attempt_if_retrying(work.connection, ids)
    apply(work, LOSE, ids, _ORPHANED)
    return count


def resend_undelivered(work: UnitOfWork, snapshot: Snapshot) -> int:
    """Sends some shards again that their worker does not have. Call it until it returns zero."""
    ids, count = _take_back(work, snapshot)
    resend(work, ids)
    return count


def _take_back(work: UnitOfWork, snapshot: Snapshot) -> tuple[list[str], int]:
    """Ends the cancelled ones among some shards. Returns the others' ids, and how many it took."""
    rows = lost_jobs.unchanged_since(work.connection, snapshot)
    rows = rows[: len(ids_within([(row.id, row.size) for row in rows]))]
    apply(work, CONFIRM_CANCEL, [row.id for row in rows if row.state == State.CANCELLED], CANCELLED)
    ids = [row.id for row in rows if row.state != State.CANCELLED]
    apply(work, LOSE_WORKER, ids)
    return ids, len(rows)
