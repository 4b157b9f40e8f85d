"""Replays, cancels or purges the jobs that match a filter.

Each function handles one chunk, so that other work goes on between two chunks. The search goes from
the newest job to the oldest, so a replayed job that fails again is not met a second time.
"""

import contextlib
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from broker_sched.engine import cancel, journals
from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import runs
from broker_sched.model.errors import JobNotFound, RequestFailed
from broker_sched.model.priority import from_property
from broker_sched.model.rank import PHASE_UNRELEASED
from broker_sched.model.states import State
from broker_sched.model.transitions import REPLAY
from broker_sched.protocol.requests import Filter, PickJob
from broker_sched.store.queries import jobs, keys, schedules
from broker_sched.store.queries import runs as stored_runs
from broker_sched.store.queries.search import IS_UNFINISHED, NOT_IN_A_RUNNING_RUN, Found, search
from broker_sched.store.rows import PendingJob

CHUNK_SIZE = 500
_MOST_RUNS = 20


class ChunkResult(NamedTuple):
    changed: Mapping[str, str]
    """By id, what became of each job that was changed."""
    before: int | None
    """The `seq` below which the next chunk starts. None if this was the last."""
    resumed_runs: Collection[str] = ()
    """All failed steps of these runs run again, also those that are not in this chunk."""


def replay_job(work: UnitOfWork, pick: PickJob) -> str:
    """Replays one job, and returns its id."""
    job = jobs.find(work.connection, pick)
    if job is None:
        raise JobNotFound(f"there is no job {pick.id or (pick.task, pick.key)!r}")
    if job.state not in REPLAY.sources:
        cause = f"job {job.id!r} is {job.state}; only a failed or cancelled job can be retried"
        raise RequestFailed(cause, "conflict")
    if refusal := journals.why_no_replay(work, [job.id]).get(job.id):
        raise RequestFailed(refusal, "conflict")
    if job.run_id is not None and (run := stored_runs.find(work.connection, job.run_id)):
        runs.refuse_if_not_resumable(run)
    if not replay_chunk(work, Filter(ids=[job.id]), State(job.state), None).changed:
        cause = f"job {job.id!r} is a step of a run that is still running, or has no known body"
        raise RequestFailed(cause, "conflict")
    return str(job.id)


def replay_chunk(
    work: UnitOfWork, wanted: Filter, state: State | None, before: int | None
) -> ChunkResult:
    """Starts each job's next generation. For a step, that means resuming its run."""
    found = search(work.connection, wanted, state, before, CHUNK_SIZE, NOT_IN_A_RUNNING_RUN)
    loaded = jobs.load(work.connection, jobs.newest_that_fit(work.connection, found.seqs))
    loaded = _up_to_a_few_runs(loaded)

    standalone = [job for job in reversed(loaded) if job.run_id is None and job.body is not None]
    refused = journals.why_no_replay(work, [job.id for job in standalone])
    standalone = [job for job in standalone if job.id not in refused]
    for job in standalone:
        job.generation += 1
        job.attempt = 1
        job.phase = PHASE_UNRELEASED
        job.is_open = True
        job.suspension = job.suspension and b""
        job.priority = from_property(job.priority)
        job.needs = None  # A worker asks again, with the limits as they are now.
        if job.schedule is not None and job.tick is not None:
            schedules.restart_tick(work.connection, job.schedule, job.tick)
    apply(work, REPLAY, standalone)

    changed = {
        job.id: "expired" if (job.expires_at or math.inf) <= work.now else "retried"
        for job in standalone
    }
    resumed_runs = []
    for run_id in {job.run_id for job in loaded if job.run_id is not None}:
        with contextlib.suppress(RequestFailed):
            runs.resume(work, run_id)
            resumed_runs.append(run_id)
            changed |= {job.id: "retried" for job in loaded if job.run_id == run_id}
    return ChunkResult(changed, _after(found, len(loaded)), resumed_runs)


def _up_to_a_few_runs(loaded: list[PendingJob]) -> list[PendingJob]:
    """To resume a run costs as much as to replay many jobs."""
    run_ids = set()
    for index, job in enumerate(loaded):
        run_ids.add(job.run_id)
        if len(run_ids) > _MOST_RUNS:
            return loaded[:index]
    return loaded


def _after(found: Found, handled: int) -> int | None:
    """Where a search goes on once its first `handled` jobs are dealt with."""
    return found.seqs[handled - 1] if handled < len(found.seqs) else found.before


def cancel_chunk(
    work: UnitOfWork, wanted: Filter, state: State | None, before: int | None
) -> ChunkResult:
    found = search(work.connection, wanted, state, before, CHUNK_SIZE, IS_UNFINISHED)
    ids = jobs.newest_that_fit(work.connection, found.seqs)
    # A filter or a duplicate's id means their unsure duplicates too.
    meant = ids if wanted.ids is None else keys.holders_of(work.connection, wanted.ids) & set(ids)
    keys.drop_spares(work.connection, meant)
    return ChunkResult(
        cancel.cancel_jobs(work, jobs.get(work.connection, ids)), _after(found, len(ids))
    )


def purge_chunk(
    work: UnitOfWork, wanted: Filter, state: State | None, before: int | None
) -> ChunkResult:
    found = search(work.connection, wanted, state, before, CHUNK_SIZE, NOT_IN_A_RUNNING_RUN)
    ids = jobs.newest_that_fit(work.connection, found.seqs)
    jobs.remove(work.connection, ids)
    return ChunkResult(dict.fromkeys(ids, "purged"), _after(found, len(ids)))
