"""Keeps the record of running jobs true as workers go silent and come back."""

from collections.abc import Sequence

from broker_sched.engine import fairness
from broker_sched.engine.transitions import apply
from broker_sched.engine.unit_of_work import UnitOfWork, concurrent
from broker_sched.model.transitions import FIND_WORKER, LOSE_WORKER
from broker_sched.protocol.fleet import Heartbeat
from broker_sched.store.queries import workers


@concurrent
def record_heartbeats(work: UnitOfWork, beats: Sequence[tuple[Heartbeat, float]]) -> None:
    """Stores heartbeats, each with the time of its arrival."""
    were_live = workers.live_among(work.connection, {beat.name for beat, _ in beats}, work.now)
    workers.save(work.connection, beats)
    changed = [beat for beat, _ in beats if (beat.state == "live") != (beat.name in were_live)]
    fairness.note_changed_fleet(work, {queue for beat in changed for queue in beat.queues})
    work.changed_queues.update(queue for beat, _ in beats for queue in beat.queues)
    apply(work, FIND_WORKER, workers.jobs_presumed_lost(work.connection, [b for b, _ in beats]))


def requeue_jobs_of_lost_workers(work: UnitOfWork) -> int:
    """Shows some jobs of silent workers as queued, and returns how many there were."""
    ids = workers.jobs_of_lost_workers(work.connection, most=4 * work.budget.slice_rows)
    apply(work, LOSE_WORKER, ids)
    return len(ids)
