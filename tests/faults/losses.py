"""Accounts for what purges and restores take. It excuses only what docs/recovery.md names."""

import math

_IN_THE_STORE = ("scheduled", "waiting")
_UNDER_WAY = ("queued", "running", "retrying")


def is_lost(row):
    return row is not None and (row.state, row.reason) == ("failed", "lost")


def account(verdict, history, rows, by_job):
    """Returns the rows by which to judge the jobs, and the ids of the jobs that may be lost.

    If a restore took a job's outcome, the job is judged by the row that the restore discarded.
    """
    _check_that_purged_jobs_stay_away(verdict, history, rows, by_job)
    rows, excused = dict(rows), set()
    for restore in reversed(history.restores):  # A discarded row may be lost by an earlier one.
        for job_id, discarded in restore.discarded.items():
            if not _may_have_taken(restore.backup.get(job_id), rows.get(job_id)):
                continue
            if discarded.state not in _IN_THE_STORE + _UNDER_WAY:
                rows[job_id] = discarded
                verdict.figures["outcomes that a restore took"] += 1
            elif _was_only_in_the_store(discarded):
                excused.add(job_id)
                verdict.figures["waiting jobs that a restore took"] += 1
    forgotten = _forgotten(history)
    for purge in history.purges:
        purged = {job_id for job_id in purge.possible - excused if is_lost(rows.get(job_id))}
        excused |= purged
        verdict.figures["jobs that a purge took"] += len(purged)
        # With neither a row nor a message, nothing is left that could show a job as lost.
        traceless = (purge.possible & forgotten) - excused - rows.keys()
        excused |= traceless
        verdict.figures["jobs that a purge and a restore took together"] += len(traceless)
    return rows, excused


def _forgotten(history):
    """The ids of the jobs whose rows a restore took, because they were newer than its backup."""
    return set().union(*(each.discarded.keys() - each.backup.keys() for each in history.restores))


def _may_have_taken(in_backup, at_the_end):
    """A job that waits in the backup is released again, and one that has ended there stays so."""
    if in_backup is None:
        return at_the_end is None or is_lost(at_the_end)
    return in_backup.state in _UNDER_WAY and is_lost(at_the_end)


def _was_only_in_the_store(row):
    """A job that the server had released may still have been in the outbox."""
    is_released = row.state == "queued" and row.released_at is not None
    return row.state in _IN_THE_STORE or is_released or bool(row.is_fan_out)


def _check_that_purged_jobs_stay_away(verdict, history, rows, by_job):
    traceless = _forgotten(history) - rows.keys()
    for purge in history.purges:
        for job_id in purge.certain:
            ran = by_job.get(job_id, ())
            if any(execution.start > purge.at for execution in ran):
                verdict.breach("came back after a purge", [job_id])
            elif job_id in traceless:
                continue
            # If it has ended before, what was purged may have been a duplicate.
            elif not is_lost(rows.get(job_id)) and all(each.end == math.inf for each in ran):
                verdict.breach("purged, but not shown as lost", [job_id])
