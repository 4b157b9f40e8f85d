"""Decides, as the parents of a step end, whether the step starts or is skipped."""

import collections
from collections.abc import Mapping, Sequence

from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import fan_outs, step_jobs
from broker_sched.model.errors import InvalidJob
from broker_sched.model.outcome import failure
from broker_sched.model.states import Reason, State
from broker_sched.model.transitions import FAIL_STEP, SKIP, WAKE
from broker_sched.model.workflow import FAILED, SUCCEEDED, Step, job_id
from broker_sched.store.queries import steps
from broker_sched.store.queries.steps import Countdown
from broker_sched.store.sql import Row

_UPSTREAM_FAILED = failure(Reason.UPSTREAM_FAILED, "a step before it did not succeed")
_NOT_NEEDED = failure(Reason.NOT_NEEDED, "no step before it failed")


def start(work: UnitOfWork, run: Row, ready: Mapping[str, Step]) -> None:
    """Starts waiting steps whose parents have ended. One whose job cannot be built fails."""
    built = []
    for name, step in ready.items():
        try:
            arguments = step_jobs.resolve_arguments(work, run, step)
            if step.for_each is not None:
                fan_outs.start(work, run, name, step, arguments)
            else:
                job = step_jobs.build(work, run, name, step, arguments)
                job.properties = step_jobs.parent_links(work, run, step)
                built.append(job)
        except InvalidJob as error:
            apply(work, FAIL_STEP, [job_id(run.id, name)], failure(error.reason, str(error)))
    apply(work, WAKE, built)


def skip_as_not_needed(work: UnitOfWork, run: Row, names: Sequence[str]) -> None:
    apply(work, SKIP, [job_id(run.id, name) for name in names], _NOT_NEEDED)


def parents_ended(work: UnitOfWork, run: Row, ended: Mapping[str, Row]) -> None:
    """Starts or skips the children that waited only for these steps, which are given by name."""
    connection = work.connection
    ended_parents: dict[str, list[Row]] = collections.defaultdict(list)
    for parent, children in steps.children_by_step(connection, run.id, ended).items():
        for child in children:
            ended_parents[child].append(ended[parent])

    countdowns, ready, after_failure, not_needed = [], [], [], []
    for child in steps.undecided(connection, run.id, ended_parents):
        countdown, runs = _count_down(child, ended_parents[child.name])
        countdowns.append(countdown)
        if countdown.open_parents:
            continue
        if runs:
            ready.append(child.name)
        elif countdown.saw_failure:
            after_failure.append(child.name)
        else:
            not_needed.append(child.name)
    steps.save_countdowns(connection, run.id, countdowns)

    apply(work, SKIP, [job_id(run.id, name) for name in after_failure], _UPSTREAM_FAILED)
    skip_as_not_needed(work, run, not_needed)
    # A step may have been cancelled while it waited.
    waiting = steps.still_waiting(connection, [job_id(run.id, name) for name in ready])
    start(work, run, steps.specs(connection, run.id, [name for name in ready if name in waiting]))


def _count_down(step: Row, parents: Sequence[Row]) -> tuple[Countdown, bool]:
    """The step's countdown now that these parents have ended, and whether it runs at zero."""
    unsuccessful = [parent for parent in parents if parent.state != State.SUCCEEDED]
    saw_failure = step.saw_failure or any(p.reason != Reason.NOT_NEEDED for p in unsuccessful)
    if step.runs_when == SUCCEEDED and unsuccessful:  # No other parent can save it.
        return Countdown(step.name, 0, saw_failure), False
    countdown = Countdown(step.name, step.open_parents - len(parents), saw_failure)
    return countdown, saw_failure or step.runs_when != FAILED
