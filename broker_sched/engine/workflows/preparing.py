"""Writes the steps of a run that is submitted or resumed. No step starts until all are written."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple, cast

import msgspec

from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import step_jobs
from broker_sched.model import codec, workflow
from broker_sched.model.continuation import Continuation, Kind, of_run
from broker_sched.model.states import State
from broker_sched.model.transitions import HOLD, RESUME
from broker_sched.model.workflow import StoredStep, WorkflowData
from broker_sched.store.queries import runs, steps
from broker_sched.store.queries.steps import Countdown, NewStep
from broker_sched.store.sql import Row, chunks

_read_new_steps = msgspec.json.Decoder(list[NewStep]).decode
_STEPS_PER_SLICE = 250


class Plan(NamedTuple):
    """A checked workflow, in the form in which one quick transaction can take all of it."""

    data: WorkflowData
    slices: list[bytes]


def plan(data: WorkflowData, steps_per_slice: int = _STEPS_PER_SLICE) -> Plan:
    """Raises `InvalidJob`. It takes seconds for the largest workflows, and needs no store."""
    graph = workflow.check(data)

    def new_steps() -> Iterator[NewStep]:
        for position, (name, step) in enumerate(data.steps.items()):
            level = graph.levels[name]
            spec = cast(StoredStep, step)  # It is only written here, and read back as one.
            yield NewStep(name, position, level, graph.parents[name], graph.children[name], spec)

    parts = chunks(list(new_steps()), steps_per_slice)
    return Plan(data, [zlib.compress(codec.encode(part), 1) for part in parts])


def store_steps(work: UnitOfWork, run: Row, continuation: Continuation) -> None:
    document = zlib.decompress(continuation.data)
    new = _read_new_steps(document)
    steps.add(work.connection, run.id, new)
    apply(work, HOLD, [step_jobs.placeholder(work, run, step.name, step.spec) for step in new])
    work.budget.spend(len(new), len(document))
    _one_more_prepared(work, run)


def reopen_steps(work: UnitOfWork, run: Row, continuation: Continuation) -> None:
    """Makes each step that did not succeed wait again. No late event can change it after that."""
    rows, end = _next_slice(work, run, continuation)
    if not rows:
        work.todo.append(continuation.then(kind=Kind.COUNT_PARENTS, cursor=0))
        return
    names = {row.name for row in rows}
    specs = steps.specs(
        work.connection, run.id, names - steps.succeeded(work.connection, run.id, names)
    )
    apply(work, RESUME, [step_jobs.placeholder(work, run, n, step) for n, step in specs.items()])
    runs.update(work.connection, run.id, open_steps=run.open_steps + len(specs))
    work.todo.append(continuation.then(cursor=end))


def count_parents(work: UnitOfWork, run: Row, continuation: Continuation) -> None:
    """Has each reopened step wait for those of its parents that did not succeed."""
    rows, end = _next_slice(work, run, continuation)
    if not rows:
        _one_more_prepared(work, run)
        return
    parents = {row.name: set(codec.decode(row.parents)) for row in rows}
    names = set(parents).union(*parents.values())
    done = steps.succeeded(work.connection, run.id, names)
    countdowns = [
        Countdown(name, 0 if name in done else len(its_parents - done), saw_failure=False)
        for name, its_parents in parents.items()
    ]
    steps.save_countdowns(work.connection, run.id, countdowns)
    work.budget.spend(len(names))
    work.todo.append(continuation.then(cursor=end))


def _next_slice(work: UnitOfWork, run: Row, continuation: Continuation) -> tuple[list[Row], int]:
    end = continuation.cursor + work.budget.slice_rows
    rows = list(steps.in_range(work.connection, run.id, continuation.cursor, end))
    work.budget.spend(len(rows))
    return rows, end


def _one_more_prepared(work: UnitOfWork, run: Row) -> None:
    runs.update(work.connection, run.id, unprepared=run.unprepared - 1)
    if run.unprepared == 1:
        is_cancelled = run.verdict == State.CANCELLED
        work.todo.append(of_run(Kind.CANCEL_RUN if is_cancelled else Kind.FIND_READY_STEPS, run))
