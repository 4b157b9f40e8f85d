"""Limits as slots that jobs hold. A job takes all of its slots or none, so none can deadlock."""

from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from broker_sched.engine import release
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.model.limits import Permit, read_permits
from broker_sched.protocol.events import Event
from broker_sched.store.schema import jobs, lines, slots
from broker_sched.store.sql import Bulk, Row, among, each, skip_existing

_take = Bulk(slots, on_conflict=skip_existing)
_taken = sa.select(sa.func.count()).where(slots.c.key == sa.bindparam("limit"))
_held_by = slots.select().where(among(slots.c.job_id), slots.c.frees_at.is_(None))
_this_slot = [slots.c[name] == sa.bindparam(f"its_{name}") for name in slots.primary_key.c.keys()]  # noqa: SIM118
_free = slots.delete().where(*_this_slot)
_time = slots.update().where(*_this_slot).values(frees_at=sa.bindparam("moment"))
_blocked = jobs.c.blocked_on == sa.bindparam("line")
_top_priority = sa.select(sa.func.max(jobs.c.priority)).where(
    _blocked, jobs.c.priority < sa.bindparam("below")
)
_in_line = (
    sa.select(jobs.c.seq, jobs.c.id, jobs.c.generation, jobs.c.attempt)
    .where(_blocked, jobs.c.priority == sa.bindparam("rank"), jobs.c.seq > sa.bindparam("after"))
    .order_by(jobs.c.seq)
    .limit(sa.bindparam("most"))
)
_best_lines = lines.select().where(lines.c.blocked_on == sa.bindparam("limit"))
_best_lines = _best_lines.order_by(lines.c.rank, lines.c.seq).limit(2)
_remove_line = lines.delete().where(lines.c.name == sa.bindparam("line"))
_save_line = Bulk(
    lines,
    on_conflict=lambda insert: insert.on_conflict_do_update(
        index_elements=["name"], set_={n: insert.excluded[n] for n in ("blocked_on", "rank", "seq")}
    ),
)

Place = tuple[int, int]
"""A job's priority, negated, and its age: the lowest goes first."""


def observe(turn: UnitOfWork, events: Sequence[Event]) -> None:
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


def free_lapsed(turn: UnitOfWork) -> None:
    lapsed = slots.delete().where(slots.c.frees_at <= turn.now).returning(slots.c.key)
    turn.changed_limits.update(turn.connection.scalars(lapsed))


def grant(turn: UnitOfWork) -> None:
    """Serves the lines that each changed limit stopped. If another stops one, it moves there."""
    for name, packed in turn.changed_lines.items():
        if first := next(_line(turn, name), None):
            key = read_permits(packed)[0].key
            _save_line.run(turn.connection, [(name, key, *first[0], packed)])
            turn.changed_limits.add(key)
    turn.changed_lines.clear()
    used: dict[str, int] = {}
    while turn.changed_limits:
        key = turn.changed_limits.pop()
        while best := turn.connection.execute(_best_lines, {"limit": key}).all():
            line, needs = best[0], read_permits(best[0].needs)
            for need in needs:
                if need.key not in used:
                    used[need.key] = turn.connection.scalar(_taken, {"limit": need.key}) or 0
            free = {need.key: need.count - used[need.key] for need in needs}
            if free[key] <= 0:
                break
            if (room := min(free.values())) <= 0:
                other = min(free, key=free.__getitem__)
                _save_line.run(
                    turn.connection, [(line.name, other, line.rank, line.seq, line.needs)]
                )
                continue
            rival = (best[1].rank, best[1].seq) if best[1:] else None
            served = _serve(turn, line, needs, min(room, 500), rival)
            for need in needs:
                used[need.key] += served


def _serve(turn: UnitOfWork, line: Row, needs: list[Permit], room: int, rival: Place | None) -> int:
    """Releases the line's jobs while there is room, and they come before the next line's first."""
    served: list[Row] = []
    for place, job in _line(turn, line.name):
        if len(served) == room or (rival is not None and place > rival):
            _save_line.run(turn.connection, [(line.name, line.blocked_on, *place, line.needs)])
            break
        served.append(job)
    else:
        turn.connection.execute(_remove_line, {"line": line.name})
    taken = [(j.id, j.generation, j.attempt, n.key, n.period, None) for j in served for n in needs]
    _take.run(turn.connection, taken)
    release.advance(turn, release.load(turn, [job.id for job in served]), granted=True)
    return len(served)


def _line(turn: UnitOfWork, name: str) -> Iterator[tuple[Place, Row]]:
    """It reads little at first, since mostly one slot is free."""
    run, rank, most = turn.connection.execute, 11, 4
    while (rank := run(_top_priority, {"line": name, "below": rank}).scalar_one()) is not None:
        after = 0
        while rows := run(
            _in_line, {"line": name, "rank": rank, "after": after, "most": most}
        ).all():
            yield from (((-rank, row.seq), row) for row in rows)
            after, most = rows[-1].seq, min(most * 4, 1000)
