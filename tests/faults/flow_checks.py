"""Checks what keys, broadcasts and the user's outbox promise."""

from collections import defaultdict

from broker_sched.protocol.fleet import LOST_AFTER
from tests.faults import losses


def orphaned_shards(verdict, load, rows, is_near_a_fault):
    """Returns the ids of the lost shards whose worker a fault may have taken."""
    found = set()
    for row in rows.values():
        if row.task == "shard" and losses.is_lost(row):
            sent = load.broadcasts.get(row.run_id, row.submitted_at)
            if is_near_a_fault(sent - LOST_AFTER, row.finished_at):
                found.add(row.id)
    verdict.figures["shards that lost their worker"] = len(found)
    return found


def check_broadcasts(verdict, load, executions, runs, cut_short, is_near_a_long_fault):
    """`runs` are the states by id, and `cut_short` the ids of the runs that a loss has ended."""
    shards, last_starts = defaultdict(set), {}
    for execution in executions:
        if execution.task == "shard":
            run, *shard = execution.label  # Its process, its index and the count.
            shards[run].add(tuple(shard))
            last_starts[run] = execution.start
    verdict.figures["confirmed broadcasts"] = len(load.broadcasts)
    for run, ran in shards.items():
        if not len(ran) == len({pid for pid, _, _ in ran}) == len({index for _, index, _ in ran}):
            verdict.breach("shard on the wrong worker", [run])
    for run in load.broadcasts.keys() - cut_short:
        is_whole = {count for _, _, count in shards[run]} == {len(shards[run])}
        state, sent = runs.get(run), load.broadcasts[run]
        if is_whole and state == "failed" and is_near_a_long_fault(sent, last_starts[run]):
            # A worker was given up as silent, came back, and its report replaced `lost`.
            verdict.figures["broadcasts that failed before a late shard"] += 1
        elif not (is_whole and state == "succeeded"):
            verdict.breach("broadcast not whole", [(run, state)])


def check_bursts(verdict, load, executions, excused, restores):
    """Each burst's last submit must have had the effect that its options promise."""
    ran = defaultdict(list)
    for execution in executions:
        if execution.task == "versioned":
            ran[execution.label[0]].append(execution)
    # A restore undoes the merges into any job that it puts back or takes away.
    excused = excused.union(*(restore.undone() for restore in restores))
    verdict.figures["bursts"] = len(load.bursts)
    for key, submits in load.bursts.items():
        is_kept = any(_serves(execution, *submits[-1]) for execution in ran[key])
        if not is_kept and not any(job["id"] in excused for job, _ in submits):
            verdict.breach("last submit of a key lost", [submits[-1][0]["id"]])


def _serves(execution, job, submitted):
    if "debounce" in job:
        return execution.label[1] >= job["args"][1]
    return (execution.start if job["unique"] == "unstarted" else execution.end) > submitted
