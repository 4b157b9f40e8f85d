"""Repairs what nothing else would move. Each function returns how many repairs it made.

The rescuer has found the candidates outside this transaction, so each is looked at again here.
"""

import collections
import enum
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from broker_sched.engine import notices, release
from broker_sched.engine.isolation import isolate
from broker_sched.engine.resend import resend
from broker_sched.engine.schedules import definitions, ticks
from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import runs
from broker_sched.model.outcome import CANCELLED, failure
from broker_sched.model.states import Reason, State
from broker_sched.model.transitions import CONFIRM_CANCEL, FAIL_STEP, LOSE, LOSE_WORKER
from broker_sched.protocol.fleet import LOST_AFTER
from broker_sched.store.queries import jobs, lost_jobs, outbox, permits, stuck, timers, workers
from broker_sched.store.queries import runs as stored_runs
from broker_sched.store.queries.lost_jobs import Snapshot
from broker_sched.store.sql import Connection, Row, ids_within

CLOCK_MARGIN = 5
"""The seconds by which the clocks of two servers may differ without a repair."""

_LOST = failure(
    Reason.LOST,
    "its message is in no queue and no worker: it was purged, refused or discarded, "
    "or the job has run and a restore of the database took its outcome",
)
_STRANDED = failure(Reason.LOST, "nothing was left that could start or end this step")


class Repair(enum.StrEnum):
    """A kind of repair, as the log and the metrics name it."""

    RESENT_JOB = "resent_job"
    RESENT_FUNCTION = "resent_function"
    LOST_JOB = "lost_job"
    CONFIRMED_CANCEL = "confirmed_cancel"
    UNHELD_JOB = "unheld_job"
    ORPHANED_SHARD = "orphaned_shard"
    UNDELIVERED_SHARD = "undelivered_shard"
    LEAKED_PERMIT = "leaked_permit"
    IDLE_LIMIT = "idle_limit"
    MISSING_WAIT_QUEUE = "missing_wait_queue"
    MISSING_TIMER = "missing_timer"
    IDLE_RUN = "idle_run"
    ENDED_TICK = "ended_tick"
    IDLE_SCHEDULE = "idle_schedule"
    FORGOTTEN_PAUSE = "forgotten_pause"
    FUTURE_TIME = "future_time"


Repairs = collections.Counter[Repair]

# Jobs whose message is gone


def settle_lost(
    work: UnitOfWork, snapshot: Snapshot, running: Collection[str], wiped_at: float
) -> Repairs:
    """Ends or resends some of the jobs that a queue has lost. Call it until it repairs nothing.

    Only a job that has not moved since the broker was wiped is sent again. Any other may have been
    purged on purpose, or may have run already before the store was restored. A durable function
    whose other message was dropped as a duplicate gets that one back.
    """
    rows = [
        row for row in lost_jobs.unchanged_since(work.connection, snapshot) if row.id not in running
    ]
    fitting = set(ids_within([(row.id, row.size) for row in rows]))
    with_duplicate = {row.id for row in stuck.functions_with_duplicate(work.connection, fitting)}
    cancelled, wiped, functions, lost = [], [], [], []
    for row in rows[: len(fitting)]:
        if row.state == State.CANCELLED:
            cancelled.append(row.id)
        elif row.has_body and lost_jobs.last_moved_at(row) < wiped_at:
            wiped.append(row.id)
        elif row.id in with_duplicate:
            functions.append(row.id)
        else:
            lost.append(row.id)
    apply(work, CONFIRM_CANCEL, cancelled, CANCELLED)
    resend(work, wiped + functions)
    jobs.begin_next_attempt_if_retrying(work.connection, lost)
    apply(work, LOSE, lost, _LOST)
    counts = {
        Repair.CONFIRMED_CANCEL: cancelled,
        Repair.RESENT_JOB: wiped,
        Repair.RESENT_FUNCTION: functions,
        Repair.LOST_JOB: lost,
    }
    return +Repairs({repair: len(ids) for repair, ids in counts.items()})


def requeue_unheld(work: UnitOfWork, snapshot: Snapshot, running: Collection[str]) -> int:
    """Shows jobs as queued that their worker no longer runs. They may then be found lost."""
    rows = lost_jobs.unchanged_since(work.connection, snapshot)
    ids = [row.id for row in rows if row.id not in running]
    apply(work, LOSE_WORKER, ids)
    return len(ids)


# Rows that the store alone shows to be stuck


def _free_leaked_permits(work: UnitOfWork, job_ids: Collection[str]) -> int:
    leaked = stuck.leaked_permits(work.connection, job_ids)
    permits.free(work.connection, [permit for permit in leaked if permit.period is None])
    # Nobody knows whether or when such a job started, so its period counts from now.
    rates = [permit for permit in leaked if permit.period is not None]
    permits.free_at(work.connection, [(p, work.wake_clock_at(work.now + p.period)) for p in rates])
    for permit in leaked:
        work.note_changed_limit(permit.key)
    return len(leaked)


def _grant_idle_limits(work: UnitOfWork, keys: Collection[str]) -> int:
    idle = stuck.idle_limits(work.connection, keys)
    for key in idle:
        work.note_changed_limit(key)
    return len(idle)


def _restore_wait_queues(work: UnitOfWork, names: Collection[str]) -> int:
    missing = stuck.missing_wait_queues(work.connection, names)
    for name in missing:
        release.note_wait_queue(work, name, stuck.needs_of_wait_queue(work.connection, name))
    return len(missing)


def _set_missing_timers(work: UnitOfWork, ids: Collection[str]) -> int:
    forgotten = stuck.jobs_without_timer(work.connection, ids)
    timers.set_due_at(work.connection, forgotten, work.wake_clock_at(work.now))
    return len(forgotten)


def _resend_functions(work: UnitOfWork, ids: Collection[str]) -> int:
    """Replaces the duplicates that were dropped in favour of a stretch which no worker runs.

    It needs no proof of a loss, since the journal lets only one of two messages run.
    """
    beats = workers.heard(work.connection, work.now)
    running = {job_id for beat, _ in beats for job_id in beat.running}
    abandoned = [
        (row.id, row.size)
        for row in stuck.functions_with_duplicate(work.connection, ids)
        if row.id not in running
        # By then a heartbeat would list the stretch. The time may be from a clock that was ahead.
        and abs(work.now - row.duplicate_at) > LOST_AFTER
        and (row.state != State.RETRYING or row.retry_at < work.now - LOST_AFTER)
    ]
    return resend(work, ids_within(abandoned))


def _move_idle_runs(work: UnitOfWork, ids: Collection[str]) -> int:
    """Tells each run of the ends that it has missed. If there are none, it fails what waits."""
    idle = stuck.idle_runs(work.connection, ids)
    for count, run_id in enumerate(idle, 1):
        run = stored_runs.get(work.connection, run_id)
        most = work.budget.slice_rows
        if unclosed := stuck.unclosed_jobs(work.connection, run_id):
            work.jobs_to_close += unclosed
        elif stranded := stored_runs.jobs_in(work.connection, run_id, FAIL_STEP.sources, most):
            stranded = jobs.first_that_fit(work.connection, stranded)
            jobs.close_unconditionally(work.connection, stranded)  # Or a child could start early.
            apply(work, FAIL_STEP, stranded, _STRANDED)
            if run.verdict == State.SUCCEEDED:
                stored_runs.update(work.connection, run_id, verdict=str(State.FAILED))
        else:
            runs.end(work, run, State(run.verdict))
        if work.budget.is_spent:
            return count
    return len(idle)


def _end_ticks(work: UnitOfWork, names: Collection[str]) -> int:
    ended = stuck.ended_ticks(work.connection, names)
    for name, at in ended:
        runs.note_tick_ended(work, name, at)
    return len(ended)


def _restart_idle_schedules(work: UnitOfWork, names: Collection[str]) -> int:
    def restart(some: Sequence[str]) -> None:
        for name in some:
            definitions.restart(work, name)

    idle = stuck.idle_schedules(work.connection, names)
    isolate(work, idle, restart, lambda name, cause: ticks.set_schedule_aside(work, name, cause))
    return len(idle)


def _take_over_pauses(work: UnitOfWork, queues: Collection[str]) -> int:
    forgotten = [each for each in stuck.forgotten_pauses(work.connection) if each.name in queues]
    notices.announce(work, forgotten)
    return len(forgotten)


class Check(NamedTuple):
    """One way in which rows can be stuck."""

    repair: Repair
    find: Callable[[Connection], list[str]]
    mend: Callable[[UnitOfWork, Collection[str]], int]
    is_sliced: bool = False
    """Whether `mend` must be called again with the same names, until it returns zero."""


def _functions_with_duplicate(connection: Connection) -> list[str]:
    return [row.id for row in stuck.functions_with_duplicate(connection)]


def _schedules_with_ended_ticks(connection: Connection) -> list[str]:
    return [name for name, _ in stuck.ended_ticks(connection)]


def _queues_with_forgotten_pauses(connection: Connection) -> list[str]:
    return [notice.name for notice in stuck.forgotten_pauses(connection)]


CHECKS = [
    Check(Repair.LEAKED_PERMIT, stuck.holders_of_leaked_permits, _free_leaked_permits),
    Check(Repair.MISSING_WAIT_QUEUE, stuck.missing_wait_queues, _restore_wait_queues),
    Check(Repair.IDLE_LIMIT, stuck.idle_limits, _grant_idle_limits),
    Check(Repair.MISSING_TIMER, stuck.jobs_without_timer, _set_missing_timers),
    Check(Repair.RESENT_FUNCTION, _functions_with_duplicate, _resend_functions),
    Check(Repair.IDLE_RUN, stuck.idle_runs, _move_idle_runs, is_sliced=True),
    Check(Repair.ENDED_TICK, _schedules_with_ended_ticks, _end_ticks),
    Check(Repair.IDLE_SCHEDULE, stuck.idle_schedules, _restart_idle_schedules),
    Check(Repair.FORGOTTEN_PAUSE, _queues_with_forgotten_pauses, _take_over_pauses),
]

# Times that a clock wrote while it was ahead


def pull_back_schedules(work: UnitOfWork, after_name: str) -> tuple[int, str | None]:
    """Corrects a page of schedules. Also returns where the next page begins, if there is one."""
    rows = stuck.schedules_due_after(work.connection, work.now + CLOCK_MARGIN, after_name)
    corrected: list[Row] = []

    def pull_back(some: Sequence[Row]) -> None:
        corrected.extend([row for row in some if definitions.pull_back(work, row, CLOCK_MARGIN)])

    # The clock sets a faulty schedule aside when it is due. Until then its fault may be mended.
    isolate(work, rows, pull_back, on_failure=lambda row, cause: None)
    return len(corrected), rows[-1].name if rows else None


def pull_back_permits_and_leases(work: UnitOfWork) -> int:
    """Call it until it returns zero."""
    work.wake_clock_at(work.now)
    latest_lease = work.now + outbox.LEASE_SECONDS + CLOCK_MARGIN
    leases = outbox.end_leases_after(work.connection, latest_lease)
    return leases + stuck.shorten_rate_permits(work.connection, work.now, CLOCK_MARGIN)
