"""Tells the job that crashes workers from the ones that were merely next to it.

A redelivery is the only trace of a crash, and every job that the worker held shows it. So each
is republished with a suspect count, and the higher the count, the further it is kept from others.
"""

import time
from collections.abc import Callable

from broker_sched.worker.delivery import Delivery

ISOLATED = 2
"""From this count on, a job runs in a child process of its own."""
SOLITARY = 3
"""It outlived that too, as under an OOM killer, so the worker holds no other job meanwhile."""
GUILTY = 6

# A restarted broker flags its whole backlog as redelivered, which is far more than a worker holds.
# Going easy on those risks only one more crash: the worker that starts after it counts again.
_LONGEST_STREAK = 2_000
_ORPHAN_SECONDS = 300


class Redeliveries:
    def __init__(self) -> None:
        self.streak = 0
        """Redeliveries since the last ordinary delivery."""
        self._orphans: dict[tuple[object, ...], Delivery] = {}
        self._orphaned_at = 0.0

    def connection_lost(self, unsettled: list[Delivery]) -> None:
        """Jobs that have started go on, and their redelivery must not start them again."""
        self.streak = _LONGEST_STREAK
        self._orphaned_at = time.monotonic()
        self._orphans |= {d.fingerprint: d for d in unsettled if d.started_at is not None}

    def forget_old(self) -> None:
        """Another worker got those redeliveries."""
        if self._orphans and time.monotonic() > self._orphaned_at + _ORPHAN_SECONDS:
            self._orphans = {key: d for key, d in self._orphans.items() if not d.is_settled}

    def adopt(self, redelivery: Delivery) -> bool:
        """Whether this worker has that very attempt already."""
        orphan = self._orphans.pop(redelivery.fingerprint, None) if self._orphans else None
        if orphan is None:
            return False
        if orphan.is_settled:
            redelivery.acks.ack([redelivery.tag])
        else:
            orphan.acks, orphan.tag = redelivery.acks, redelivery.tag
            orphan.consumer = redelivery.consumer
            orphan.acks.unsettled[orphan.tag] = orphan
        return True

    def suspects(self, redelivery: Delivery, ran_alone: Callable[[Delivery], bool]) -> bool:
        """The last counts take proof that it ran: a quorum queue also redelivers after a cancel."""
        self.streak += 1
        if redelivery.job_headers.suspect >= SOLITARY:
            return ran_alone(redelivery)
        return self.streak <= _LONGEST_STREAK
