"""Checks what durable functions promise."""

import itertools
import json
import math
from collections import defaultdict

_HAND_OVER_SECONDS = 2


def check(verdict, load, executions, rows, excused, restores):
    """`excused` has the ids of the jobs that a purge or a restore may have taken."""
    steps = defaultdict(list)
    for execution in executions:
        if execution.task == "lasting":
            steps[execution.job].append(execution)
    # A restore takes a journal's later steps, and a purge may take a child.
    undone = excused.union(*(restore.undone() for restore in restores))
    verdict.figures["durable functions"] = len(load.functions)
    for job_id in set(load.functions) - undone:
        row = rows.get(job_id)
        if row is not None and row.state == "failed" and b"Lost" in row.error and excused:
            verdict.figures["functions whose child was lost"] += 1
        elif row is None or row.state != "succeeded":
            verdict.breach("function not succeeded", [(job_id, row and row.state)])
        else:
            _check_function(verdict, job_id, steps[job_id], *json.loads(row.result))


def _check_function(verdict, job_id, executions, chain, payloads):
    """Each execution's label is its step's name, and the results that it was given."""
    ran = [execution.label for execution in executions]
    names = [name for name, _ in ran]
    verdict.figures["repeated steps"] += len(names) - len(set(names))
    if payloads != [1, 2]:
        verdict.breach("signal lost or doubled", [(job_id, payloads)])
    if any(_was_known_to_be_done(*pair) for pair in itertools.combinations(executions, 2)):
        verdict.breach("a finished step ran again", [(job_id, "".join(names))])
    if any([name, chain[:index]] not in ran for index, name in enumerate("abcde")):
        verdict.breach("a journal mixes executions", [job_id])


def _was_known_to_be_done(earlier, later):
    """Once a step has begun, the one before it was safe.

    The exception is a live stretch whose journal a duplicate has just taken, before it hears that.
    """
    is_hand_over = earlier.end < math.inf and later.start < earlier.start + _HAND_OVER_SECONDS
    return later.label[0] < earlier.label[0] and not is_hand_over
