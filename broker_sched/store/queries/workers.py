"""The registry of workers, and what a lost one means for its jobs."""

import time
from collections.abc import Sequence

import msgspec
import sqlalchemy as sa

from broker_sched.model import codec
from broker_sched.model.states import State
from broker_sched.model.times import moment
from broker_sched.protocol.events import PHASE_DEAD_LETTER
from broker_sched.protocol.fleet import LOST_AFTER, Heartbeat, WorkerStatus
from broker_sched.store.schema import jobs, workers
from broker_sched.store.sql import Bulk, among, each

KEPT_SECONDS = 3600

read_heartbeat = msgspec.json.Decoder(Heartbeat).decode

_save = Bulk(
    workers,
    on_conflict=lambda insert: insert.on_conflict_do_update(
        index_elements=["name"],
        set_={name: insert.excluded[name] for name in workers.c.keys()[1:]},
        # Two servers may store one worker's heartbeats out of order, but its clock may step back.
        where=(insert.excluded.sent_at >= workers.c.sent_at)
        | (insert.excluded.seen_at > workers.c.seen_at + sa.literal_column("4")),
    ),
)
_is_live = sa.exists().where(
    workers.c.name == jobs.c.worker, workers.c.seen_at > sa.bindparam("since")
)
_orphaned = jobs.c.state == str(State.RUNNING), jobs.c.worker.is_not(None), ~_is_live
# Only `requeue_orphans` leaves a queued job with a start. The rank stays, so any event wins.
_run_again = jobs.update().values(state=str(State.RUNNING))
_run_again = _run_again.where(
    among(jobs.c.id),
    jobs.c.state + "" == str(State.QUEUED),
    jobs.c.worker == sa.bindparam("name"),
    jobs.c.started_at.is_not(None),
    jobs.c.phase < PHASE_DEAD_LETTER,
)


def save(connection: sa.Connection, beats: Sequence[tuple[Heartbeat, float]]) -> None:
    """Each comes with the time of its arrival."""
    _save.run(connection, [(b.name, b.state, b.sent_at, at, codec.encode(b)) for b, at in beats])
    for beat, _ in beats:
        each(connection, _run_again, beat.running, name=beat.name)


def has_orphans(connection: sa.Connection) -> bool:
    query = sa.select(jobs.c.id).where(*_orphaned).limit(1)
    return connection.scalar(query, {"since": time.time() - LOST_AFTER}) is not None


def requeue_orphans(connection: sa.Connection) -> int:
    """Only the record changes: the broker itself delivers a lost worker's jobs again."""
    change = jobs.update().where(*_orphaned).values(state=str(State.QUEUED))
    return connection.execute(change, {"since": time.time() - LOST_AFTER}).rowcount


def remove_before(connection: sa.Connection, when: float) -> None:
    connection.execute(workers.delete().where(workers.c.seen_at < when))


def listed(connection: sa.Connection) -> list[WorkerStatus]:
    query = workers.select().where(workers.c.state != "stopped").order_by(workers.c.name)
    found, since = [], time.time() - LOST_AFTER
    for row in connection.execute(query):
        beat = read_heartbeat(row.heartbeat)
        fields = {name: getattr(beat, name, None) for name in WorkerStatus.__struct_fields__}
        fields.update(started_at=moment(beat.started_at), seen_at=moment(row.seen_at))
        fields["clock_skew"] = round(beat.sent_at - row.seen_at, 3)
        if row.seen_at <= since:
            fields.update(state="lost", busy=0, running=[])
        found.append(msgspec.convert(fields, WorkerStatus))
    return found
