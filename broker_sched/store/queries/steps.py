"""What the engine reads and writes about the steps of a run, and the items of a fan-out."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from broker_sched.model import codec
from broker_sched.model.rank import PHASE_UNRELEASED
from broker_sched.model.states import UNFINISHED_STATES, Reason, State
from broker_sched.model.workflow import Graph, Step
from broker_sched.protocol.headers import MOST_LINKS
from broker_sched.store.schema import jobs, steps
from broker_sched.store.sql import (
    BulkInsert,
    Condition,
    Connection,
    Row,
    columns,
    in_chunk,
    run_in_chunks,
    state_in,
)

_read_step = msgspec.json.Decoder(Step).decode

# The graph


class Countdown(NamedTuple):
    """How far the parents of a step have come."""

    step: str
    open_parents: int
    """Zero once the step is started or skipped."""
    saw_failure: bool


_add = BulkInsert(steps)
_named = steps.c.run_id == sa.bindparam("run"), in_chunk(steps.c.name)
_this_step = steps.c.run_id == sa.bindparam("run"), steps.c.name == sa.bindparam("step")
_children = sa.select(steps.c.name, steps.c.children).where(*_named)
_specs = sa.select(steps.c.name, steps.c.spec).where(*_named)
_undecided = sa.select(*columns(steps, "name", "runs_when", "open_parents", "saw_failure")).where(
    *_named, steps.c.open_parents.is_not(None)
)
_update = steps.update().where(*_this_step)
_lower_open_items = _update.values(open_items=steps.c.open_items - sa.bindparam("count")).returning(
    steps.c.open_items
)


def add(connection: Connection, run_id: str, specs: dict[str, Step], graph: Graph) -> None:
    rows = [
        (
            run_id,
            name,
            position,
            graph.levels[name],
            step.when,
            len(graph.parents[name]) or None,
            False,  # saw_failure
            0,  # open_items
            codec.encode(graph.children[name]),
            codec.encode(graph.parents[name]),
            codec.encode(step),
        )
        for position, (name, step) in enumerate(specs.items())
    ]
    _add.run(connection, rows)


def parents_by_step(connection: Connection, run_id: str) -> dict[str, list[str]]:
    query = sa.select(steps.c.name, steps.c.parents).where(steps.c.run_id == run_id)
    rows = connection.execute(query.order_by(steps.c.position))
    return {row.name: codec.decode(row.parents) for row in rows}


def children_by_step(
    connection: Connection, run_id: str, names: Collection[str]
) -> dict[str, list[str]]:
    rows = run_in_chunks(connection, _children, names, run=run_id)
    return {row.name: codec.decode(row.children) for row in rows}


def specs(connection: Connection, run_id: str, names: Collection[str]) -> dict[str, Step]:
    rows = run_in_chunks(connection, _specs, names, run=run_id)
    return {row.name: _read_step(row.spec) for row in rows}


def undecided(connection: Connection, run_id: str, names: Collection[str]) -> list[Row]:
    """Those of the steps that are neither started nor skipped."""
    return run_in_chunks(connection, _undecided, names, run=run_id)


def save_countdowns(connection: Connection, run_id: str, countdowns: Iterable[Countdown]) -> None:
    rows = [
        {
            "run": run_id,
            "step": each.step,
            "open_parents": each.open_parents or None,
            "saw_failure": each.saw_failure,
        }
        for each in countdowns
    ]
    if rows:
        connection.execute(_update, rows)


# The jobs of steps

_result_bytes = sa.func.coalesce(sa.func.sum(sa.func.length(jobs.c.result)), 0)
_sizes = sa.select(_result_bytes).where(in_chunk(jobs.c.id))
_results = sa.select(jobs.c.id, jobs.c.result).where(in_chunk(jobs.c.id))
_outcomes = sa.select(*columns(jobs, "id", "state", "error")).where(in_chunk(jobs.c.id))
_waiting = sa.select(jobs.c.step).where(in_chunk(jobs.c.id), jobs.c.state == str(State.WAITING))
_traces = sa.select(*columns(jobs, "step", "traceparent", "worker")).where(in_chunk(jobs.c.id))


def succeeded(connection: Connection, run_id: str) -> set[str]:
    """The names of the steps that have succeeded."""
    query = sa.select(jobs.c.step).where(
        jobs.c.run_id == run_id, jobs.c.state == str(State.SUCCEEDED), jobs.c.item.is_(None)
    )
    return set(connection.scalars(query))


def still_waiting(connection: Connection, ids: Collection[str]) -> set[str]:
    """The step names of those of the jobs that are waiting."""
    return {row.step for row in run_in_chunks(connection, _waiting, ids)}


def result_bytes(connection: Connection, ids: Collection[str]) -> int:
    return sum(size for (size,) in run_in_chunks(connection, _sizes, ids))


def results(connection: Connection, ids: Collection[str]) -> dict[str, bytes]:
    return {row.id: row.result or b"null" for row in run_in_chunks(connection, _results, ids)}


def outcomes(connection: Connection, ids: Collection[str]) -> list[Row]:
    return run_in_chunks(connection, _outcomes, ids)


def traces(connection: Connection, ids: Collection[str]) -> list[Row]:
    return run_in_chunks(connection, _traces, ids)


# Fan-outs


class FanOut(NamedTuple):
    run_id: str
    step: str

    def has_item(self, *states: State) -> Condition:
        """The condition for its items in these states, or in any."""
        # Naming the states lets the run's index find one step's jobs.
        return sa.and_(
            jobs.c.run_id == self.run_id,
            state_in(jobs.c.state, states or State),
            jobs.c.step == self.step,
            jobs.c.item >= 0,
        )


_item_traces = (
    sa.select(jobs.c.traceparent)
    .where(jobs.c.run_id == sa.bindparam("run"), in_chunk(jobs.c.step), jobs.c.item >= 0)
    .where(state_in(jobs.c.state, (State.SUCCEEDED, State.FAILED)))
    .limit(MOST_LINKS)
)


def begin_fan_out(
    connection: Connection, fan_out: FanOut, job_id: str, items: int, now: float
) -> None:
    connection.execute(_update, {"run": fan_out.run_id, "step": fan_out.step, "open_items": items})
    connection.execute(jobs.update().where(jobs.c.id == job_id).values(started_at=now, run_at=None))


def lower_open_items(connection: Connection, fan_out: FanOut, count: int) -> int:
    """Returns how many items are still open."""
    params = {"run": fan_out.run_id, "step": fan_out.step, "count": count}
    return connection.scalar(_lower_open_items, params) or 0


def request_cancel(connection: Connection, job_id: str) -> None:
    """Notes on a fan-out's own job that it is to end as cancelled once its items have ended."""
    change = jobs.update().where(jobs.c.id == job_id).values(reason=str(Reason.CANCELLED))
    connection.execute(change)


def is_cancel_requested(connection: Connection, job_id: str) -> bool:
    reason = connection.scalar(sa.select(jobs.c.reason).where(jobs.c.id == job_id))
    return bool(reason == Reason.CANCELLED)


def held_items(connection: Connection, fan_out: FanOut, most: int) -> Sequence[str]:
    """The ids of the first items that `max_parallel` holds back."""
    query = sa.select(jobs.c.id).where(
        fan_out.has_item(State.WAITING), jobs.c.phase == PHASE_UNRELEASED
    )
    return connection.scalars(query.order_by(jobs.c.item).limit(most)).all()


def unfinished_items(connection: Connection, fan_out: FanOut) -> Sequence[Row]:
    query = sa.select(jobs.c.id, jobs.c.phase).where(fan_out.has_item(*UNFINISHED_STATES))
    return connection.execute(query).all()


def succeeded_items(connection: Connection, fan_out: FanOut) -> set[int]:
    """The positions of the items that have succeeded."""
    return set(connection.scalars(sa.select(jobs.c.item).where(fan_out.has_item(State.SUCCEEDED))))


def unsuccessful_items(connection: Connection, fan_out: FanOut) -> Sequence[str]:
    query = sa.select(jobs.c.id).where(fan_out.has_item(), jobs.c.state != str(State.SUCCEEDED))
    return connection.scalars(query.order_by(jobs.c.item)).all()


def item_result_bytes(connection: Connection, fan_out: FanOut) -> int:
    return connection.scalar(sa.select(_result_bytes).where(fan_out.has_item())) or 0


def item_results(connection: Connection, fan_out: FanOut) -> list[bytes]:
    query = sa.select(jobs.c.result).where(fan_out.has_item()).order_by(jobs.c.item)
    return [result or b"null" for result in connection.scalars(query)]


def item_traces(connection: Connection, run_id: str, names: Collection[str]) -> list[Row]:
    return run_in_chunks(connection, _item_traces, names, run=run_id)
