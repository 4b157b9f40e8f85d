"""Queues for a terminal."""

import msgspec

from broker_sched.cli import output
from broker_sched.cli.checks import looks_purged
from broker_sched.cli.output import Data
from broker_sched.protocol.fleet import QueueStatus


def show_queues(found: list[Data]) -> None:
    queues = msgspec.convert(found, list[QueueStatus])
    header = ("queue", "state", "in broker", "workers", "busy", "jobs")
    rows = [
        (
            queue.name,
            "paused" if queue.paused else "open",
            queue.depth,
            queue.workers,
            f"{queue.busy}/{queue.slots}",
            output.counts_text(queue.counts) or None,
        )
        for queue in queues
    ]
    output.table(header, rows, [_warning(queue) for queue in queues])


def _warning(queue: QueueStatus) -> str | None:
    if queue.depth is None:
        return "the broker has no such queue; is the name misspelt?"
    if looks_purged(queue):
        return "it is empty, yet jobs show as queued: workers hold them, or it was purged"
    if queue.depth and not queue.workers:
        return "no worker consumes it"
    return None
