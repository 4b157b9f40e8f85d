"""The entries of journals. A journal is given by its `seq`."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from broker_sched.model import codec
from broker_sched.model.journal import CHILDREN, Entry, EntryKind
from broker_sched.model.outcome import Error, Outcome
from broker_sched.model.states import State
from broker_sched.settings import MIB
from broker_sched.store.queries.journals import remove_some
from broker_sched.store.schema import journal_entries as entries
from broker_sched.store.schema import journals
from broker_sched.store.sql import (
    BulkInsert,
    Connection,
    Row,
    ids_within,
    in_chunk,
    run_in_chunks,
    skip_existing,
)

_PAGE_ROWS = 2000
_LARGE = ("error", "value", "request")

_of_journal = entries.c.journal == sa.bindparam("its_journal")
_from = _of_journal & (entries.c.position >= sa.bindparam("start"))
_is_open = entries.c.finished_at.is_(None)
_brief = sa.select(*(column for column in entries.c if column.name not in _LARGE))


def _size(*names: str) -> sa.ColumnElement[int]:
    return sum((sa.func.coalesce(sa.func.length(entries.c[n]), 0) for n in names), sa.literal(0))


def _in_order(*columns: Any) -> sa.Select[Any]:
    return sa.select(*columns).where(_from).order_by(entries.c.position).limit(sa.bindparam("most"))


_add = BulkInsert(entries, ("journal", *Entry.__struct_fields__), skip_existing)
_sent_back = [entries.c[name] for name in Entry.__struct_fields__ if name != "request"]
_bytes_before = sa.func.sum(_size("error", "value")).over(
    order_by=entries.c.position, rows=(None, -1)
)
_measured = _in_order(entries.c.position, _bytes_before.label("before")).subquery()
_last_that_fits = sa.select(sa.func.max(_measured.c.position)).where(
    sa.func.coalesce(_measured.c.before, 0) <= MIB
)
_page = _in_order(*_sent_back).where(entries.c.position <= _last_that_fits.scalar_subquery())
_count = sa.select(sa.func.count()).where(_from)
_at = _brief.where(_of_journal, in_chunk(entries.c.position))
_this = _of_journal & (entries.c.position == sa.bindparam("its_position"))
_length = sa.select(journals.c.length).where(journals.c.seq == entries.c.journal).scalar_subquery()
_end = entries.update().where(_this, _is_open).values(ended_after=_length)
_has_open_child = (
    sa.select(entries.c.position)
    .where(_of_journal, _is_open, entries.c.child_id.is_not(None))
    .where(entries.c.name == sa.bindparam("its_name"))
    .where(entries.c.occurrence == sa.bindparam("its_occurrence"))
    .limit(1)
)
_awaiting = (
    sa.select(entries.c.journal, entries.c.position, entries.c.child_id, journals.c.job_id)
    .join(journals, journals.c.seq == entries.c.journal)
    .where(in_chunk(entries.c.child_id), entries.c.child_id.is_not(None), _is_open)
    .where(entries.c.kind == sa.bindparam("its_kind"), entries.c.request.is_(None))
    .where(journals.c.job_id.is_not(None))
)


def add(connection: Connection, new: Sequence[tuple[int, Entry]]) -> None:
    _add.run(connection, [(journal, *_row_of(entry)) for journal, entry in new])


def _row_of(entry: Entry) -> tuple[Any, ...]:
    position, kind, *middle, error, value, request = msgspec.structs.astuple(entry)
    small = [str(each) if isinstance(each, State) else each for each in middle]
    large = error and codec.encode(error), bytes(value) or None, bytes(request) or None
    return position, str(kind), *small, *large


def page(connection: Connection, journal: int, start: int, most: int = _PAGE_ROWS) -> list[Entry]:
    """The entries from a position on, as many as fit into one answer."""
    wanted = {"its_journal": journal, "start": start, "most": most}
    return list(map(_entry_of, connection.execute(_page, wanted)))


def _entry_of(row: Row) -> Entry:
    fields = dict(zip(Entry.__struct_fields__, row, strict=False))
    fields["kind"], fields["state"] = EntryKind(fields["kind"]), State(fields["state"])
    fields["error"] = fields["error"] and msgspec.json.decode(fields["error"], type=Error)
    fields["value"] = msgspec.Raw(fields["value"] or b"")
    return Entry(**fields)


def at(connection: Connection, journal: int, positions: Collection[int]) -> list[Row]:
    """The entries at these positions, in order and without their large columns."""
    rows = run_in_chunks(connection, _at, positions, its_journal=journal)
    return sorted(rows, key=lambda row: row.position)


def count_from(connection: Connection, journal: int, start: int) -> int:
    return connection.scalar(_count, {"its_journal": journal, "start": start}) or 0


def cut_at_first_gap(connection: Connection, journal: int, start: int) -> int:
    """Removes the entries that come after a missing one, and returns the journal's length."""
    wanted = {"its_journal": journal, "start": start}
    stored = set(connection.scalars(sa.select(entries.c.position).where(_from), wanted))
    length = start
    while length in stored:
        length += 1
    if length < start + len(stored):
        connection.execute(entries.delete().where(_from), wanted | {"start": length})
    return length


def end(connection: Connection, ends: Sequence[tuple[Row, Outcome]], now: float) -> None:
    """Gives open entries their outcomes."""
    rows = [
        {
            "its_journal": entry.journal,
            "its_position": entry.position,
            "state": str(State.FAILED if outcome.error else State.SUCCEEDED),
            "finished_at": now,
            "value": bytes(outcome.result) or None,
            "error": outcome.error and codec.encode(outcome.error),
            "request": None,
        }
        for entry, outcome in ends
    ]
    if rows:
        connection.execute(_end, rows)


def end_backoff(connection: Connection, entry: Row, now: float) -> None:
    wanted = {"its_journal": entry.journal, "its_position": entry.position}
    connection.execute(_end, wanted | {"finished_at": now})


def update(connection: Connection, journal: int, positions: Collection[int], **values: Any) -> None:
    statement = entries.update().where(_of_journal, in_chunk(entries.c.position)).values(values)
    run_in_chunks(connection, statement, positions, its_journal=journal)


def remove_some_before(connection: Connection, journal: int, position: int, most: int) -> int:
    conditions = entries.c.journal == journal, entries.c.position < position
    return remove_some(connection, entries, most, *conditions)


# Children


def has_open_child_like(connection: Connection, entry: Row) -> bool:
    """Whether any child of this entry's `call` or `gather` has not ended."""
    wanted = {
        "its_journal": entry.journal,
        "its_name": entry.name,
        "its_occurrence": entry.occurrence,
    }
    return connection.scalar(_has_open_child, wanted) is not None


def unstarted_children(connection: Connection, journal: int, start: int, most: int) -> list[Row]:
    """Whole entries from a position on, as many as one transaction may handle."""
    is_unstarted = entries.c.request.is_not(None) & _is_open
    wanted = {"its_journal": journal, "start": start, "most": most}
    sizes = _in_order(entries.c.position, _size("request")).where(is_unstarted)
    fitting = ids_within(connection.execute(sizes, wanted).all())
    whole = _in_order(entries).where(is_unstarted)
    return list(connection.execute(whole, wanted | {"most": len(fitting)})) if fitting else []


def open_before(connection: Connection, journal: int, position: int, most: int) -> Sequence[Row]:
    """Some open entries, each with whether it is a child that the server has started."""
    has_started = entries.c.kind.in_(map(str, CHILDREN)) & entries.c.request.is_(None)
    query = _brief.add_columns(has_started.label("has_started"))
    query = query.where(entries.c.journal == journal, _is_open, entries.c.position < position)
    return connection.execute(query.limit(most)).all()


def awaiting(connection: Connection, kind: EntryKind, child_ids: Collection[str]) -> list[Row]:
    """The open entries of these children, each with the `job_id` of its function."""
    return run_in_chunks(connection, _awaiting, child_ids, its_kind=str(kind))


def parent_of(kind: EntryKind, child_id: sa.ColumnElement[str]) -> sa.Label[str]:
    """A column with the id of the durable function that has started a job or run."""
    return (
        sa.select(journals.c.job_id)
        .join(entries, journals.c.seq == entries.c.journal)
        .where(entries.c.child_id == child_id, entries.c.kind == str(kind))
        .limit(1)
        .label("parent_id")
    )


# Replays

_is_cancel = entries.c.kind == str(EntryKind.CANCEL)
_is_trouble = _is_cancel | (entries.c.state == str(State.FAILED))


def void_for_replay(connection: Connection, journal: int, start: int) -> None:
    """Has the function do again what ended it. A cancel stays if it has been cleaned up after."""
    update(connection, journal, last_troubles(connection, journal, start), is_void=True)
    wanted = {"its_journal": journal, "start": start}
    cancel = sa.select(entries.c.position).where(_from, _is_cancel, ~entries.c.is_void)
    if connection.scalar(cancel, wanted) is None:
        was_cancelled = entries.c.state == str(State.CANCELLED)
        connection.execute(
            entries.update().where(_from, was_cancelled).values(is_void=True), wanted
        )


def last_troubles(connection: Connection, journal: int, start: int) -> list[int]:
    """The positions of the failures and the cancel after which the function began nothing."""
    counts = _from & ~entries.c.is_void
    wanted = {"its_journal": journal, "start": start}
    latest = sa.select(sa.func.max(entries.c.begun_after)).where(counts, ~_is_cancel)
    query = sa.select(entries.c.position).where(
        counts,
        _is_trouble,
        sa.func.coalesce(entries.c.ended_after, entries.c.position + 1)
        > (connection.scalar(latest, wanted) or 0),
    )
    return list(connection.scalars(query, wanted))


def latest_trouble(connection: Connection, journal: int, start: int) -> Row | None:
    """The last entry that is a failure or the cancel."""
    query = _brief.where(_from, _is_trouble, ~entries.c.is_void).order_by(entries.c.position.desc())
    return connection.execute(query.limit(1), {"its_journal": journal, "start": start}).first()
