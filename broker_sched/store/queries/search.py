"""Finding jobs by a filter, at a cost that does not grow with the store.

An index for each mix of filters would slow the tracker. So a search walks the one index that suits
it best, and stops after a fixed number of rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa
from msgspec.structs import replace

from broker_sched.model.selection import MOST_SELECTED, Selection
from broker_sched.model.states import UNFINISHED_STATES, State
from broker_sched.protocol.requests import Filter, ListDead, Page
from broker_sched.store.queries import job_status, keys, labels
from broker_sched.store.schema import jobs, runs
from broker_sched.store.sql import Condition, Connection, state_in, unindexed

MOST_SCANNED = 20_000
_TIMES_A_PAGE = 200


IS_UNFINISHED = state_in(unindexed(jobs.c.state), UNFINISHED_STATES)
NOT_IN_A_RUNNING_RUN = ~sa.exists().where(
    runs.c.id == jobs.c.run_id, runs.c.state == str(State.RUNNING)
)
"""The steps of a running run are left to it: they can be replayed or purged once it has ended."""

_FIELDS = (
    "key",
    "run_id",
    "schedule",
    "task",
    "queue",
    "reason",
    "error_type",
    "worker",
    "step",
    "fair_key",
)
_IN_ORDER = ("schedule", "state", "task", "queue")
"""The columns whose index lists the jobs of one value by `seq`."""
_F = TypeVar("_F", bound=Filter)


class Found(NamedTuple):
    seqs: list[int]
    """Newest first."""
    before: int | None
    """The `seq` below which the search goes on. None if it is complete."""


def page(connection: Connection, wanted: ListDead, state: State | None) -> Page:
    before = None if wanted.cursor is None else int(wanted.cursor)
    wanted = with_holders(connection, wanted)
    seqs, before = search(connection, wanted, state, before, wanted.limit)
    return Page(job_status.summaries(connection, seqs), None if before is None else str(before))


def with_holders(connection: Connection, wanted: _F) -> _F:
    """The filter, so that the id of a duplicate finds the job that it leads to."""
    holders = keys.holders_of(connection, wanted.ids or ())
    return replace(wanted, ids=[*(wanted.ids or ()), *holders]) if holders else wanted


def count(connection: Connection, wanted: Filter, state: State | None, guard: Condition) -> int:
    query = sa.select(sa.func.count()).select_from(jobs).where(*matching(wanted, state), guard)
    return connection.scalar(query) or 0


def select(
    connection: Connection, wanted: Filter, states: Sequence[State | None], guard: Condition
) -> Selection | None:
    """The jobs that `count` counts, or None if they are too many for a selection."""
    seqs: list[int] = []
    submitted_by = 0.0
    for state in states:
        query = sa.select(jobs.c.seq, jobs.c.submitted_at).where(*matching(wanted, state), guard)
        query = query.limit(MOST_SELECTED + 1 - len(seqs))
        for seq, submitted_at in connection.execute(query, execution_options={"yield_per": 10_000}):
            seqs.append(seq)
            submitted_by = max(submitted_by, submitted_at)
        if len(seqs) > MOST_SELECTED:
            return None
    return Selection(sorted(set(seqs)), submitted_by)


def ids_of(connection: Connection, seqs: Sequence[int], submitted_by: float) -> list[str]:
    """The ids of a part of a selection, newest first."""
    query = sa.select(jobs.c.id).where(
        jobs.c.seq.in_(seqs), jobs.c.submitted_at + 0 <= submitted_by
    )
    return list(connection.scalars(query.order_by(jobs.c.seq.desc())))


def runs_of(connection: Connection, ids: Sequence[str]) -> dict[str, str]:
    """By id, the run of each of these jobs that has one."""
    query = sa.select(jobs.c.id, jobs.c.run_id).where(jobs.c.id.in_(ids))
    return {job_id: run_id for job_id, run_id in connection.execute(query) if run_id}


def search(
    connection: Connection,
    wanted: Filter,
    state: State | None,
    before: int | None,
    limit: int,
    *more: Condition,
) -> Found:
    """Finds up to `limit` jobs below the `seq` `before` that match, also the `more` conditions."""
    span = [] if before is None else [jobs.c.seq < before]

    def scan() -> Found:
        walked, floor = _best_index(connection, wanted, state, span)
        query = sa.select(jobs.c.seq).where(*matching(wanted, state, walked), *span, *more)
        if floor is not None:
            query = query.where(jobs.c.seq >= floor)
        # Left to itself, a planner walks the whole table to save a small sort.
        order = jobs.c.seq if walked is None or walked in _IN_ORDER else jobs.c.seq + 0
        seqs = list(connection.scalars(query.order_by(order.desc()).limit(limit + 1)))
        return Found(seqs[:limit], seqs[limit - 1] if len(seqs) > limit else floor)

    found = scan()
    if found.before is not None and len(found.seqs) < limit and (times := _times(wanted)):
        # Jobs are stored roughly in order of time, so most of the rest can be ruled out.
        last = _last_seq(connection, times, found.before)
        if last is None or found.seqs:
            return Found(found.seqs, None if last is None else last + 1)
        if last < found.before - 1:
            span[:] = [jobs.c.seq <= last]
            return scan()
    return found


def _last_seq(connection: Connection, times: list[Condition], before: int) -> int | None:
    """The highest `seq` below `before` within the times.

    It walks the index of times backwards, in pages. Each page asks only for a higher `seq` than
    the best so far, which the index checks without reading a row. Given `max(seq)`, PostgreSQL
    would read every row.
    """
    query = sa.select(jobs.c.seq, jobs.c.submitted_at).where(*times, jobs.c.seq + 0 < before)
    query = query.order_by(jobs.c.submitted_at.desc()).limit(_TIMES_A_PAGE)
    best, rest = None, query
    while rows := connection.execute(rest).all():
        best = max(row.seq for row in rows)
        rest = query.where(jobs.c.seq > best, jobs.c.submitted_at <= rows[-1].submitted_at)
    return best


def matching(wanted: Filter, state: State | None, walked: str | None = "") -> list[Condition]:
    """The filter as SQL conditions.

    The planner may use only the index of the column `walked`: none for None, and any by default.
    """

    def column(name: str, nothing: Any = "") -> sa.ColumnElement[Any]:
        return jobs.c[name] if walked in ("", name) else jobs.c[name] + nothing

    equal = _equal(wanted, state)
    conditions = [column(name) == value for name, value in equal.items() if name != "key"]
    if wanted.key is not None:
        id_column = jobs.c.id if walked in ("", "key") else jobs.c.id + ""
        conditions.append(id_column.in_(keys.ids_with(wanted.key)))
    if wanted.ids is not None:
        conditions.append(column("id").in_(wanted.ids))
    conditions += _times(wanted, column("submitted_at", 0))
    return conditions + labels.matching(wanted.meta or {})


def _best_index(
    connection: Connection, wanted: Filter, state: State | None, span: list[Condition]
) -> tuple[str | None, int | None]:
    """The column whose index reaches furthest back, and the `seq` at which the walk must stop."""
    equal = _equal(wanted, state)
    if wanted.ids is not None:
        return "id", None
    for name in ("key", "run_id"):
        if name in equal:
            return name, None
    if times := _times(wanted):
        beyond = sa.select(jobs.c.submitted_at).where(*times).order_by(jobs.c.submitted_at)
        if connection.scalar(beyond.offset(MOST_SCANNED).limit(1)) is None:
            return "submitted_at", None
    last = sa.select(jobs.c.seq).where(*span).order_by(jobs.c.seq.desc())
    last = last.offset(MOST_SCANNED - 1).limit(1)
    floors: dict[str | None, int | None] = {
        name: connection.scalar(last.where(jobs.c[name] == equal[name]))
        for name in _IN_ORDER
        if name in equal
    }
    floors = floors or {None: connection.scalar(last)}
    return min(floors.items(), key=lambda item: item[1] or 0)


def _equal(wanted: Filter, state: State | None) -> dict[str, str | None]:
    """The value that each filtered column must have."""
    values = {name: getattr(wanted, name) for name in _FIELDS} | {"state": state and str(state)}
    equal = {name: value for name, value in values.items() if value is not None}
    # Empty text matches the dead letters that lack these two. For a key it must not match NULL:
    # a script's unset variable would then hit every job.
    lacking = ("task", "error_type") if state is State.FAILED else ()
    return equal | {name: None for name in lacking if equal.get(name) == ""}


def _times(wanted: Filter, column: sa.ColumnElement[Any] = jobs.c.submitted_at) -> list[Condition]:
    since = [] if wanted.since is None else [column >= wanted.since.timestamp()]
    return since + ([] if wanted.until is None else [column < wanted.until.timestamp()])
