"""Crash isolation: tells the job that crashes workers from those that were merely next to it.

A redelivery is the only trace of a crash, and every job that the dead worker held shows it. So a
worker hands each redelivered job back with its suspect count raised. `decide.on_runnable` keeps a
job further from others as that count grows.
"""

import time
from collections.abc import Awaitable, Callable

from broker_sched.worker.consume.subscriptions import Subscriptions
from broker_sched.worker.decide import RUN_ALONE_FROM
from broker_sched.worker.delivery import Delivery
from broker_sched.worker.execute.slots import Slots

# A restarted broker flags its whole backlog as redelivered, which is far more than a worker holds.
# Not suspecting those risks only one more crash: the worker that starts after it counts again.
MAX_STREAK = 2_000
_ORPHAN_SECONDS = 300


class Redeliveries:
    """Tells the redeliveries that show a crash from those that have another cause.

    It lasts as long as the worker, across connections. An orphan is a job that had started when
    the connection was lost: it goes on running, but its delivery can no longer be acknowledged.
    """

    def __init__(self) -> None:
        self.streak = 0
        """How many runnable jobs were redelivered since the last first-time delivery."""
        self._orphans: dict[tuple[object, ...], Delivery] = {}
        self._orphaned_at = 0.0

    def is_suspect(self, redelivery: Delivery, ran_alone: Callable[[Delivery], bool]) -> bool:
        """Whether a redelivery, which `streak` already counts, raises its job's suspect count."""
        if redelivery.job_headers.suspect >= RUN_ALONE_FROM:
            # These counts lead to a dead letter, so they need proof that the job ran. A quorum
            # queue also redelivers after a cancel.
            return ran_alone(redelivery)
        return self.streak <= MAX_STREAK

    def connection_lost(self, unsettled: list[Delivery]) -> None:
        """Expects redeliveries that no crash caused, and remembers the orphans among them."""
        self.streak = MAX_STREAK
        self._orphaned_at = time.monotonic()
        for delivery in unsettled:
            if delivery.started_at is not None and delivery.stretch is not None:
                delivery.lose_stretch()  # The journal lets any worker go on from its last step.
            elif delivery.started_at is not None:
                self._orphans[delivery.fingerprint] = delivery

    def adopt(self, redelivery: Delivery) -> bool:
        """Gives a redelivery to its orphan, so that the job does not start twice.

        Returns False if it has no orphan here.
        """
        orphan = self._orphans.pop(redelivery.fingerprint, None) if self._orphans else None
        if orphan is None:
            return False
        if orphan.is_settled:
            redelivery.acks.ack([redelivery.tag])
        else:
            orphan.acks = redelivery.acks
            orphan.tag = redelivery.tag
            orphan.consumer_tag = redelivery.consumer_tag
            orphan.acks.unsettled[orphan.tag] = orphan
        return True

    def forget_old_orphans(self) -> None:
        """Forgets finished orphans after a while: their redeliveries went to another worker."""
        if self._orphans and time.monotonic() > self._orphaned_at + _ORPHAN_SECONDS:
            self._orphans = {
                fingerprint: orphan
                for fingerprint, orphan in self._orphans.items()
                if not orphan.is_settled
            }


class CrashIsolation:
    """Keeps other jobs from starting while a suspect is handed back or runs alone.

    It lasts as long as one connection. It only pauses the slots; the `Consumer` unpauses them.
    """

    def __init__(
        self,
        *,
        slots: Slots,
        subscriptions: Subscriptions,
        hand_back: Callable[[Delivery], None],
        announce_runs_alone: Callable[[Delivery], Awaitable[None]],
    ) -> None:
        self.lone_job: Delivery | None = None
        """The job that runs alone, or waits to."""
        self.leaving_suspects: list[Delivery] = []
        """The suspects that are being handed back, until the broker has their acks."""
        self._slots = slots
        self._subscriptions = subscriptions
        self._hand_back = hand_back
        self._announce_runs_alone = announce_runs_alone

    def pause_until_settled(self, suspect: Delivery) -> None:
        """Starts no job while a suspect is handed back: a crash before its ack would double it."""
        self.leaving_suspects.append(suspect)
        self._slots.is_paused = True

    async def lets_jobs_start(self) -> bool:
        """Whether the broker has the ack of every leaving suspect, and no job must run alone."""
        if count := len(self.leaving_suspects):
            if not all(suspect.is_settled for suspect in self.leaving_suspects):
                return False
            await self._subscriptions.round_trip()
            del self.leaving_suspects[:count]  # More may have arrived meanwhile.
        return not self.leaving_suspects and self.lone_job is None

    def run_alone(self, delivery: Delivery) -> None:
        """Keeps a job until the worker holds no other. A second such job is handed back."""
        if self.lone_job is None:
            self.lone_job = delivery
            self._slots.is_paused = True
        else:
            self._hand_back(delivery)

    @property
    def unstarted_lone_job(self) -> Delivery | None:
        if self.lone_job is not None and self.lone_job.started_at is None:
            return self.lone_job
        return None

    def hand_back_unstarted_lone_job(self) -> None:
        if (delivery := self.unstarted_lone_job) is not None:
            self.lone_job = None
            self._hand_back(delivery)

    async def prepare_lone_start(self, lone_job: Delivery) -> bool:
        """Returns False while the worker holds another job. Else it readies this one to start.

        It tells all workers that the job runs alone, which is their proof if this one dies. It
        also waits until the broker has all acks, so that a crash would redeliver no other job.
        """
        if self._subscriptions.count_unsettled() != 1 or self._slots:
            return False
        await self._announce_runs_alone(lone_job)
        await self._subscriptions.round_trip()
        return True
