"""Finds the shards of broadcasts that no worker will report on."""

from typing import NamedTuple

from broker_sched.protocol.fleet import HEARTBEAT_SECONDS
from broker_sched.store.queries import lost_jobs, workers
from broker_sched.store.sql import Connection


class Stranded(NamedTuple):
    """Two snapshots, as in `lost_jobs`."""

    orphaned: dict[int, int]
    """Their worker has stopped, or gone silent."""
    undelivered: dict[int, int]
    """Their worker is there and does not have them. Its inbox ends with each connection."""


def stranded(connection: Connection, now: float) -> Stranded:
    found = Stranded({}, {})
    if not (released := lost_jobs.released_shards(connection)):
        return found
    fleet = {beat.inbox: (beat, seen_at) for beat, seen_at in workers.heard(connection, now)}
    for row, progress in released:
        if row.queue not in fleet:
            found.orphaned[row.seq] = progress
            continue
        beat, seen_at = fleet[row.queue]
        is_overdue = (
            seen_at > max(lost_jobs.last_moved_at(row), row.retry_at or 0) + HEARTBEAT_SECONDS
        )
        if (
            is_overdue
            and beat.state == "live"
            and beat.shards is not None
            and row.id not in beat.shards
        ):
            found.undelivered[row.seq] = progress
    return found
