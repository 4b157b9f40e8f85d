"""Decides, as the parents of a step end, whether the step starts or is skipped."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import msgspec

from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import fan_outs, step_jobs
from broker_sched.model import codec
from broker_sched.model.continuation import Continuation, Kind, of_run
from broker_sched.model.errors import InvalidJob
from broker_sched.model.outcome import Outcome, failure
from broker_sched.model.states import Reason, State
from broker_sched.model.transitions import FAIL_STEP, SKIP, WAKE
from broker_sched.model.workflow import FAILED, SUCCEEDED, job_id
from broker_sched.store.queries import steps
from broker_sched.store.queries.steps import Countdown
from broker_sched.store.sql import Row

_UPSTREAM_FAILED = failure(Reason.UPSTREAM_FAILED, "a step before it did not succeed")
_NOT_NEEDED = failure(Reason.NOT_NEEDED, "no step before it failed")
_AFTER_SKIP = failure(Reason.NOT_NEEDED, "a step before it was not needed")


class EndedJob(NamedTuple):
    """What a run must learn of one of its jobs."""

    step: str
    item: int | None
    state: str
    reason: str | None

    @classmethod
    def of(cls, job: Row) -> Self:
        return cls(job.step, job.item, job.state, job.reason)


read_ended_jobs = msgspec.json.Decoder(list[EndedJob]).decode


def find_ready(work: UnitOfWork, run: Row, continuation: Continuation) -> None:
    """Starts the steps that wait for no parent, once all of a run's steps are written."""
    end = continuation.cursor + work.budget.slice_rows
    rows = steps.in_range(work.connection, run.id, continuation.cursor, end)
    if len(rows) == work.budget.slice_rows:
        work.todo.append(continuation.then(cursor=end))
    ready = [row for row in rows if row.open_parents is None]
    # In a resumed run all its parents have succeeded, so a step that waits for a failure is spare.
    spare = {row.name for row in ready if row.runs_when == FAILED and not row.saw_failure}
    _skip(work, run, list(steps.still_held(work.connection, run.id, spare)), _NOT_NEEDED)
    _start(work, run, [row.name for row in ready if row.name not in spare])


def start_named(work: UnitOfWork, run: Row, continuation: Continuation) -> None:
    _start(work, run, codec.decode(continuation.data))


def _start(work: UnitOfWork, run: Row, ready: Sequence[str]) -> None:
    """Starts steps whose parents have ended. One whose job cannot be built fails."""
    held = steps.still_held(work.connection, run.id, ready)  # One may have been cancelled.
    names = [name for name in ready if name in held]
    specs = steps.specs(work.connection, run.id, names)
    built, size = [], 0
    for index, name in enumerate(names):
        if index and (size > work.budget.slice_bytes or work.budget.is_spent):
            work.todo.append(of_run(Kind.START_STEPS, run, data=codec.encode(names[index:])))
            break
        step = specs[name]
        try:
            arguments = step_jobs.resolve_arguments(work, run, step)
            if step.for_each is not None:
                fan_outs.start(work, run, name, step, arguments)
            else:
                job = step_jobs.build(work, run, name, step, arguments)
                job.properties = step_jobs.parent_links(work, run, step)
                built.append(job)
                size += len(job.body or b"")
        except InvalidJob as error:
            apply(work, FAIL_STEP, [job_id(run.id, name)], failure(error.reason, str(error)))
    apply(work, WAKE, built)


def _skip(work: UnitOfWork, run: Row, names: Sequence[str], why: Outcome) -> None:
    apply(work, SKIP, [job_id(run.id, name) for name in names], why)


def tell_children(work: UnitOfWork, run: Row, continuation: Continuation) -> None:
    """Starts or skips the children that waited only for these ended steps.

    The cursor counts the pairs of a parent and a child that have been dealt with.
    """
    connection = work.connection
    ended = read_ended_jobs(continuation.data)
    children = steps.children_by_step(connection, run.id, [parent.step for parent in ended])
    pairs = ((parent, child) for parent in ended for child in children.get(parent.step, ()))
    end = continuation.cursor + work.budget.slice_rows
    ended_parents: dict[str, list[EndedJob]] = collections.defaultdict(list)
    for parent, name in itertools.islice(pairs, continuation.cursor, end):
        ended_parents[name].append(parent)
    if next(pairs, None):
        work.todo.append(continuation.then(cursor=end))
    work.budget.spend(len(ended_parents))

    countdowns, ready, after_failure, after_skip, not_needed = [], [], [], [], []
    for child in steps.undecided(connection, run.id, ended_parents):
        countdown, runs = _count_down(child, ended_parents[child.name])
        countdowns.append(countdown)
        if countdown.open_parents:
            continue
        if runs:
            ready.append(child.name)
        elif countdown.saw_failure:
            after_failure.append(child.name)
        elif child.runs_when == SUCCEEDED:
            after_skip.append(child.name)
        else:
            not_needed.append(child.name)
    steps.save_countdowns(connection, run.id, countdowns)

    _skip(work, run, after_failure, _UPSTREAM_FAILED)
    _skip(work, run, after_skip, _AFTER_SKIP)
    _skip(work, run, not_needed, _NOT_NEEDED)
    _start(work, run, ready)


def _count_down(step: Row, parents: Sequence[EndedJob]) -> tuple[Countdown, bool]:
    """The step's countdown now that these parents have ended, and whether it runs at zero."""
    unsuccessful = [parent for parent in parents if parent.state != State.SUCCEEDED]
    saw_failure = step.saw_failure or any(p.reason != Reason.NOT_NEEDED for p in unsuccessful)
    if step.runs_when == SUCCEEDED and unsuccessful:  # No other parent can save it.
        return Countdown(step.name, 0, saw_failure), False
    countdown = Countdown(step.name, step.open_parents - len(parents), saw_failure)
    return countdown, saw_failure or step.runs_when != FAILED
