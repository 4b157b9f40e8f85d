"""The registry of workers, and the jobs of workers that were lost."""

import time
from collections.abc import Collection, Sequence

import msgspec
import sqlalchemy as sa

from broker_sched.model import codec
from broker_sched.model.rank import PHASE_DEAD_LETTER
from broker_sched.model.states import State
from broker_sched.model.times import moment
from broker_sched.protocol.fleet import LOST_AFTER, Heartbeat, WorkerStatus
from broker_sched.store.schema import jobs, workers
from broker_sched.store.sql import BulkInsert, Connection, in_chunk, run_in_chunks, unindexed

KEPT_SECONDS = 3600

read_heartbeat = msgspec.json.Decoder(Heartbeat).decode

_save = BulkInsert(
    workers,
    on_conflict=lambda insert: insert.on_conflict_do_update(
        index_elements=["name"],
        set_={name: insert.excluded[name] for name in workers.c.keys()[1:]},
        # Two servers may store one worker's heartbeats out of order, but its clock may step back.
        where=(insert.excluded.sent_at >= workers.c.sent_at)
        | (insert.excluded.seen_at > workers.c.seen_at + sa.literal_column("4"))
        # So may the server's.
        | (insert.excluded.seen_at < workers.c.seen_at - sa.literal_column("60")),
    ),
)
_has_live_worker = sa.exists().where(
    workers.c.name == jobs.c.worker, workers.c.seen_at > sa.bindparam("since")
)
# A time far ahead is from a clock that has gone back since, and says nothing of the present.
_is_heard = workers.c.seen_at.between(
    sa.bindparam("now", type_=sa.Double) - LOST_AFTER, sa.bindparam("now", type_=sa.Double) + 60
)
_is_live = (workers.c.state == "live") & _is_heard
_of_lost_workers = sa.select(jobs.c.id).where(
    jobs.c.state == str(State.RUNNING), jobs.c.worker.is_not(None), ~_has_live_worker
)
# Only the loss of its worker leaves a job queued with a start time.
_presumed_lost = sa.select(jobs.c.id, jobs.c.worker).where(
    in_chunk(jobs.c.id),
    unindexed(jobs.c.state) == str(State.QUEUED),
    jobs.c.started_at.is_not(None),
    jobs.c.phase < PHASE_DEAD_LETTER,
)


def save(connection: Connection, beats: Sequence[tuple[Heartbeat, float]]) -> None:
    """Stores heartbeats, each with the time of its arrival."""
    latest = {
        beat.name: (beat.name, beat.state, beat.sent_at, at, codec.encode(beat))
        for beat, at in beats
    }
    _save.run(connection, sorted(latest.values()))


def jobs_of_lost_workers(connection: Connection, most: int | None = None) -> Sequence[str]:
    """The ids of running jobs whose worker has gone silent."""
    since = time.time() - LOST_AFTER
    return connection.scalars(_of_lost_workers.limit(most), {"since": since}).all()


def jobs_presumed_lost(connection: Connection, beats: Sequence[Heartbeat]) -> list[str]:
    """The ids of jobs that their worker is running, though they show as queued."""
    running = {(job_id, beat.name) for beat in beats for job_id in beat.running}
    rows = run_in_chunks(connection, _presumed_lost, {job_id for job_id, _ in running})
    return [row.id for row in rows if (row.id, row.worker) in running]


def latest_heartbeats(connection: Connection) -> list[tuple[Heartbeat, float]]:
    """The heartbeat of each worker that has not stopped, with the time of its arrival."""
    rows = connection.execute(workers.select().where(workers.c.state != "stopped"))
    return [(read_heartbeat(row.heartbeat), row.seen_at) for row in rows]


def live(connection: Connection, now: float) -> list[Heartbeat]:
    """The heartbeats of the workers that take jobs, by name."""
    query = sa.select(workers.c.heartbeat).where(_is_live).order_by(workers.c.name)
    return list(map(read_heartbeat, connection.scalars(query, {"now": now})))


def heard(connection: Connection, now: float) -> list[tuple[Heartbeat, float]]:
    """The heartbeat of each worker that is live or draining, with the time of its arrival."""
    query = workers.select().where(workers.c.state != "stopped", _is_heard)
    return [
        (read_heartbeat(row.heartbeat), row.seen_at)
        for row in connection.execute(query, {"now": now})
    ]


def live_among(connection: Connection, names: Collection[str], now: float) -> set[str]:
    query = sa.select(workers.c.name).where(in_chunk(workers.c.name), _is_live)
    return {row.name for row in run_in_chunks(connection, query, names, now=now)}


def newest_first(connection: Connection) -> list[Heartbeat]:
    """The heartbeat of each worker, by its start. Those that have stopped or are lost come last."""
    since, beats = time.time() - LOST_AFTER, []
    for row in connection.execute(workers.select()):
        beat = read_heartbeat(row.heartbeat)
        beats.append(
            beat if row.seen_at > since else msgspec.structs.replace(beat, state="stopped")
        )
    return sorted(beats, key=lambda beat: (beat.state == "stopped", -beat.started_at))


def clock_skews(connection: Connection, names: Collection[str]) -> dict[str, float]:
    """The seconds by which each worker's clock was ahead at its last heartbeat."""
    query = sa.select(workers.c.name, workers.c.sent_at - workers.c.seen_at)
    return dict(run_in_chunks(connection, query.where(in_chunk(workers.c.name)), names))


def remove_before(connection: Connection, when: float) -> None:
    connection.execute(workers.delete().where(workers.c.seen_at < when))


def statuses(connection: Connection) -> list[WorkerStatus]:
    """All workers that have not stopped, by name."""
    query = workers.select().where(workers.c.state != "stopped").order_by(workers.c.name)
    found, since = [], time.time() - LOST_AFTER
    for row in connection.execute(query):
        beat = read_heartbeat(row.heartbeat)
        fields = {name: getattr(beat, name, None) for name in WorkerStatus.__struct_fields__}
        fields.update(
            started_at=moment(beat.started_at),
            seen_at=moment(row.seen_at),
            clock_skew=round(beat.sent_at - row.seen_at, 3),
            is_cut_off=False,
        )
        if row.seen_at <= since:
            fields.update(state="lost", busy=0, running=[], is_blocked=False)
        found.append(msgspec.convert(fields, WorkerStatus))
    return found
