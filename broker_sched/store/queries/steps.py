"""What the engine reads and writes about the steps of a run, and the items of a fan-out."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from broker_sched.model import codec
from broker_sched.model.rank import PHASE_UNRELEASED
from broker_sched.model.states import UNFINISHED_STATES, Reason, State
from broker_sched.model.workflow import Step, StoredStep, job_id
from broker_sched.protocol.headers import MOST_LINKS
from broker_sched.store import prepared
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
    unindexed,
)

_read_step = msgspec.json.Decoder(StoredStep).decode

# The graph


class Countdown(NamedTuple):
    """How far the parents of a step have come."""

    step: str
    open_parents: int
    """Zero once the step is started or skipped."""
    saw_failure: bool


class NewStep(msgspec.Struct, array_like=True):
    """A step of a new run, with its place in the graph."""

    name: str
    position: int
    level: int
    parents: list[str]
    children: list[str]
    spec: StoredStep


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
_in_range = (
    steps.c.run_id == sa.bindparam("run"),
    steps.c.position >= sa.bindparam("start"),
    steps.c.position < sa.bindparam("end"),
)


def add(connection: Connection, run_id: str, new: Sequence[NewStep]) -> None:
    rows = [
        (
            run_id,
            step.name,
            step.position,
            step.level,
            step.spec.when,
            len(step.parents) or None,
            False,  # saw_failure
            0,  # open_items
            None,  # free_places
            codec.encode(step.children),
            codec.encode(step.parents),
            codec.encode(step.spec),
        )
        for step in new
    ]
    _add.run(connection, rows)


def in_range(connection: Connection, run_id: str, start: int, end: int) -> Sequence[Row]:
    """The steps at the positions from `start` on and before `end`, without their specs."""
    listed = columns(steps, "name", "runs_when", "open_parents", "saw_failure", "parents")
    query = sa.select(*listed).where(*_in_range).order_by(steps.c.position)
    return connection.execute(query, {"run": run_id, "start": start, "end": end}).all()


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
    if len(rows) == 1:
        prepared.run(connection, _update, rows[0])
    elif rows:
        connection.execute(_update, rows)


# The jobs of steps

_result_bytes = sa.func.coalesce(sa.func.sum(sa.func.length(jobs.c.result)), 0)
_sizes = sa.select(_result_bytes).where(in_chunk(jobs.c.id))
_results = sa.select(jobs.c.id, jobs.c.result).where(in_chunk(jobs.c.id))
_outcomes = sa.select(*columns(jobs, "id", "state", "error")).where(in_chunk(jobs.c.id))
_steps_of = sa.select(jobs.c.step).where(in_chunk(jobs.c.id))
_is_held = (unindexed(jobs.c.state) == str(State.WAITING)) & (jobs.c.phase == PHASE_UNRELEASED)
_held = _steps_of.where(_is_held).with_for_update()
_succeeded = _steps_of.where(unindexed(jobs.c.state) == str(State.SUCCEEDED))
_traces = sa.select(*columns(jobs, "step", "traceparent", "worker")).where(in_chunk(jobs.c.id))


def succeeded(connection: Connection, run_id: str, names: Iterable[str]) -> set[str]:
    """Those of the steps that have succeeded."""
    ids = [job_id(run_id, name) for name in names]
    return {row.step for row in run_in_chunks(connection, _succeeded, ids)}


def still_held(connection: Connection, run_id: str, names: Iterable[str]) -> set[str]:
    """Those of the steps that have neither started nor ended."""
    ids = [job_id(run_id, name) for name in names]
    return {row.step for row in run_in_chunks(connection, _held, ids)}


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
    connection: Connection, fan_out: FanOut, *, items: int, places: int, now: float
) -> None:
    this_step = {"run": fan_out.run_id, "step": fan_out.step}
    connection.execute(_update, this_step | {"open_items": items, "free_places": places})
    own_row = jobs.update().where(jobs.c.id == job_id(*fan_out))
    connection.execute(own_row.values(started_at=now, run_at=None))


def take_places(connection: Connection, fan_out: FanOut, wanted: int) -> int:
    """Takes up to `wanted` of the places that `max_parallel` leaves, and returns how many."""
    this_step = {"run": fan_out.run_id, "step": fan_out.step}
    free = connection.scalar(sa.select(steps.c.free_places).where(*_this_step), this_step) or 0
    if taken := min(free, wanted):
        connection.execute(_update, this_step | {"free_places": free - taken})
    return taken


def free_places(connection: Connection, fan_out: FanOut, count: int) -> None:
    more = _update.values(free_places=sa.func.coalesce(steps.c.free_places, 0) + count)
    connection.execute(more, {"run": fan_out.run_id, "step": fan_out.step})


def lower_open_items(connection: Connection, fan_out: FanOut, count: int) -> int:
    """Returns how many items are still open."""
    params = {"run": fan_out.run_id, "step": fan_out.step, "count": count}
    return connection.scalar(_lower_open_items, params) or 0


def request_cancel(connection: Connection, fan_out: FanOut) -> None:
    """Notes on a fan-out's own job that it is to end as cancelled once its items have ended."""
    change = jobs.update().where(jobs.c.id == job_id(*fan_out))
    connection.execute(change.values(reason=str(Reason.CANCELLED)))


def is_cancel_requested(connection: Connection, fan_out: FanOut) -> bool:
    reason = connection.scalar(sa.select(jobs.c.reason).where(jobs.c.id == job_id(*fan_out)))
    return bool(reason == Reason.CANCELLED)


def held_items(connection: Connection, fan_out: FanOut, most: int) -> Sequence[Row]:
    """The ids and sizes of the first items that `max_parallel` holds back."""
    query = sa.select(jobs.c.id, sa.func.length(jobs.c.body)).where(
        fan_out.has_item(State.WAITING), jobs.c.phase == PHASE_UNRELEASED
    )
    return connection.execute(query.order_by(jobs.c.item).limit(most)).all()


def items_in_range(
    connection: Connection, fan_out: FanOut, states: Sequence[State], start: int, end: int
) -> dict[int, str]:
    """The ids, by position, of the items in these states from `start` on and before `end`."""
    query = sa.select(jobs.c.item, jobs.c.id).where(
        fan_out.has_item(*states), jobs.c.item >= start, jobs.c.item < end
    )
    return dict(connection.execute(query).all())


def has_unfinished_items_from(connection: Connection, fan_out: FanOut, start: int) -> bool:
    is_left = sa.exists().where(fan_out.has_item(*UNFINISHED_STATES), jobs.c.item >= start)
    return bool(connection.scalar(sa.select(is_left)))


def unsuccessful_items(connection: Connection, fan_out: FanOut) -> tuple[int, int]:
    """How many items have neither succeeded nor skipped, and the position of the first."""
    states = [state for state in State if state not in (State.SUCCEEDED, State.SKIPPED)]
    query = sa.select(sa.func.count(), sa.func.min(jobs.c.item)).where(fan_out.has_item(*states))
    count, first = connection.execute(query).one()
    return count, first


def item_result_bytes(connection: Connection, fan_out: FanOut) -> int:
    return connection.scalar(sa.select(_result_bytes).where(fan_out.has_item())) or 0


def item_results(connection: Connection, fan_out: FanOut) -> list[bytes]:
    query = sa.select(jobs.c.result).where(fan_out.has_item()).order_by(jobs.c.item)
    return [result or b"null" for result in connection.scalars(query)]


def item_traces(connection: Connection, run_id: str, names: Collection[str]) -> list[Row]:
    return run_in_chunks(connection, _item_traces, names, run=run_id)
