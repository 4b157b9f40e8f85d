"""Limits as slots that jobs hold. A job takes all of its slots or none, so none can deadlock."""

from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from broker_sched.model.events import Event
from broker_sched.model.limits import Need, read_needs
from broker_sched.store import release
from broker_sched.store.schema import jobs, slots
from broker_sched.store.sql import Bulk, Row, among, chunks, each, skip_existing
from broker_sched.store.turn import Turn

_take = Bulk(slots, on_conflict=skip_existing)
_taken = sa.select(sa.func.count()).where(slots.c.key == sa.bindparam("limit"))
_held_by = slots.select().where(among(slots.c.job_id), slots.c.frees_at.is_(None))
_this_slot = [slots.c[name] == sa.bindparam(f"its_{name}") for name in slots.primary_key.c.keys()]  # noqa: SIM118
_free = slots.delete().where(*_this_slot)
_time = slots.update().where(*_this_slot).values(frees_at=sa.bindparam("moment"))
_blocked = jobs.c.blocked_on == sa.bindparam("limit")
_top_priority = sa.select(sa.func.max(jobs.c.priority)).where(
    _blocked, jobs.c.priority < sa.bindparam("below")
)
_in_line = (
    sa.select(jobs.c.seq, jobs.c.id, jobs.c.generation, jobs.c.attempt, jobs.c.needs)
    .where(_blocked, jobs.c.priority == sa.bindparam("rank"), jobs.c.seq > sa.bindparam("after"))
    .order_by(jobs.c.seq)
    .limit(sa.bindparam("most"))
)
_move = jobs.update().where(among(jobs.c.id)).values(blocked_on=sa.bindparam("limit"))


def observe(turn: Turn, events: Sequence[Event]) -> None:
    """A concurrency slot frees when its attempt ends, and a rate slot a period after the start."""
    started = {(e.id, e.generation, e.attempt) for e in events if e.started_at is not None}
    ended = {(e.id, e.generation, e.attempt) for e in events if e.finished_at is not None}
    freed, timed = [], []
    for slot in each(turn.connection, _held_by, {e.id for e in events}):
        attempt = slot.job_id, slot.generation, slot.attempt
        which = {f"its_{name}": getattr(slot, name) for name in slots.primary_key.c.keys()}  # noqa: SIM118
        if slot.period is not None and attempt in started:
            # From when we hear of it, which is never early, whatever the worker's clock says.
            timed.append(which | {"moment": turn.due(turn.now + slot.period)})
        elif attempt in ended:
            freed.append(which)
            turn.changed_limits.add(slot.key)
    for statement, rows in ((_free, freed), (_time, timed)):
        if rows:
            turn.connection.execute(statement, rows)


def free_lapsed(turn: Turn) -> None:
    lapsed = slots.delete().where(slots.c.frees_at <= turn.now).returning(slots.c.key)
    turn.changed_limits.update(turn.connection.scalars(lapsed))


def grant(turn: Turn) -> None:
    """Serves each changed limit's line. A job that another limit stops moves to that line."""
    counts: dict[str, int] = {}

    def is_full(need: Need) -> bool:
        if need.key not in counts:
            counts[need.key] = turn.connection.scalar(_taken, {"limit": need.key}) or 0
        return counts[need.key] >= need.count

    while turn.changed_limits:
        key = turn.changed_limits.pop()
        granted, taken = [], []
        moved: dict[str, list[str]] = {}
        for row in _line(turn, key):
            needs = read_needs(row.needs)
            full = [need.key for need in needs if is_full(need)]
            if key in full:
                break
            if full:
                moved.setdefault(full[0], []).append(row.id)
                continue
            granted.append(row.id)
            for need in needs:
                counts[need.key] += 1
                taken.append((row.id, row.generation, row.attempt, need.key, need.period, None))
        _take.run(turn.connection, taken)
        for other, ids in moved.items():
            each(turn.connection, _move, ids, limit=other)
        for ids in chunks(granted):
            release.advance(turn, release.load(turn, ids), granted=True)


def _line(turn: Turn, key: str) -> Iterator[Row]:
    """By priority, then by age. It reads little at first, since mostly one slot is free."""
    run, rank, most = turn.connection.execute, 11, 4
    while (rank := run(_top_priority, {"limit": key, "below": rank}).scalar_one()) is not None:
        after = 0
        while rows := run(
            _in_line, {"limit": key, "rank": rank, "after": after, "most": most}
        ).all():
            yield from rows
            after, most = rows[-1].seq, min(most * 4, 1000)
