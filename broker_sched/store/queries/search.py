"""Finding jobs by a filter, at a cost that does not grow with the store.

An index for each mix of filters would slow the tracker. So a search walks the one index that suits
it best, and gives up its turn after a fixed number of rows.
"""

from typing import Any, NamedTuple

import sqlalchemy as sa

from broker_sched.model.states import State
from broker_sched.protocol.requests import Filter, ListDead, Page
from broker_sched.store.queries import job_status
from broker_sched.store.schema import jobs

MOST_SCANNED = 20_000

Condition = sa.ColumnElement[bool]

_FIELDS = ("key", "run_id", "schedule", "task", "queue", "reason", "error_type")
_IN_ORDER = ("schedule", "state", "task", "queue")


class Found(NamedTuple):
    seqs: list[int]
    """Newest first."""
    before: int | None
    """Where to go on, unless that was all."""


def page(connection: sa.Connection, wanted: ListDead, state: State | None) -> Page:
    before = None if wanted.cursor is None else int(wanted.cursor)
    seqs, before = search(connection, wanted, state, before, wanted.limit)
    return Page(job_status.summaries(connection, seqs), None if before is None else str(before))


def search(
    connection: sa.Connection,
    wanted: Filter,
    state: State | None,
    before: int | None,
    limit: int,
    *more: Condition,
) -> Found:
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


def _last_seq(connection: sa.Connection, times: list[Condition], before: int) -> int | None:
    """The highest below `before` in that time. A good first guess makes the walk a quick one."""
    seq = jobs.c.seq + 0
    older = sa.select(seq).where(*times, seq < before)
    if (guess := connection.scalar(older.order_by(jobs.c.submitted_at.desc()).limit(1))) is None:
        return None
    better = sa.select(sa.func.max(seq)).where(*times, seq > guess, seq < before)
    return int(connection.scalar(better) or guess)


def matching(wanted: Filter, state: State | None, walked: str | None = "") -> list[Condition]:
    """Hides all indexes but that of `walked` from the planner, unless it is empty."""

    def column(name: str, nothing: Any = "") -> sa.ColumnElement[Any]:
        return jobs.c[name] if walked in ("", name) else jobs.c[name] + nothing

    conditions = [column(name) == value for name, value in _equal(wanted, state).items()]
    if wanted.ids is not None:
        conditions.append(column("id").in_(wanted.ids))
    return conditions + _times(wanted, column("submitted_at", 0))


def _best_index(
    connection: sa.Connection, wanted: Filter, state: State | None, span: list[Condition]
) -> tuple[str | None, int | None]:
    """The column whose index reaches furthest back, and the `seq` at which its turn ends."""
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
    values = {name: getattr(wanted, name) for name in _FIELDS} | {"state": state and str(state)}
    equal = {name: value for name, value in values.items() if value is not None}
    # For these alone: an empty key from a script's unset variable must not match every job.
    lacking = ("task", "error_type") if state is State.FAILED else ()
    return equal | {name: None for name in lacking if equal.get(name) == ""}


def _times(wanted: Filter, column: sa.ColumnElement[Any] = jobs.c.submitted_at) -> list[Condition]:
    since = [] if wanted.since is None else [column >= wanted.since.timestamp()]
    return since + ([] if wanted.until is None else [column < wanted.until.timestamp()])
