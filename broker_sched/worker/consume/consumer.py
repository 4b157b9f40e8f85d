"""Takes deliveries from the queues on one connection, and hands back those that should not wait.

The consumer puts the other modules of this package to work: `subscriptions.py` talks to the
broker, `prefetch.py` and `batch_room.py` say how much to fetch, `quorum.py` has the precautions for
quorum queues, and `isolation.py` keeps suspects apart from other jobs.

Deliveries arrive, and jobs finish, during every `await` here. So a condition that is tested again
after one is not a repetition.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import pika

from broker_sched.amqp.acks import Acks
from broker_sched.amqp.connection import Channel
from broker_sched.amqp.topology import Names
from broker_sched.protocol.message import is_anchor
from broker_sched.worker.consume import prefetch
from broker_sched.worker.consume.batch_room import BatchRoom, Room
from broker_sched.worker.consume.isolation import CrashIsolation
from broker_sched.worker.consume.prefetch import PrefetchPolicy, Shrink
from broker_sched.worker.consume.sources import Source
from broker_sched.worker.consume.subscriptions import Subscriptions
from broker_sched.worker.delivery import Delivery, DeliveryBatch
from broker_sched.worker.execute.slots import Slots
from broker_sched.worker.foreign import ForeignDelivery

log = logging.getLogger("broker_sched.worker")

_LONGEST_RIPE_SECONDS = 30
"""How long a worker keeps a batch that waits for a slot, while its queue has a backlog."""


class Consumer:
    """Keeps the slots supplied with jobs. A worker makes a new one for each connection."""

    def __init__(
        self,
        *,
        channels: Sequence[Channel],
        sources: Sequence[Source],
        names: Names,
        max_unacked: int,
        slots: Slots,
        prefetch_policy: PrefetchPolicy,
        receive: Callable[[Delivery, CrashIsolation], None],
        hand_back: Callable[[Delivery], None],
        announce_runs_alone: Callable[[Delivery], Awaitable[None]],
    ) -> None:
        self.channels = channels
        self.is_draining = False
        self.has_stopped = False
        """Whether a drain has cancelled the subscriptions and handed back the waiting jobs."""
        self._queues = {source.queue for source in sources}
        self._source_count = len(sources)
        self._has_several_queues = len(sources) > 1
        self._slots = slots
        self._prefetch_policy = prefetch_policy
        self._batch_room = BatchRoom()
        self._receive = receive
        self._hand_back = hand_back
        self._paused_queues_changed = False
        self._is_fill_scheduled = False
        self._is_quorum = any(source.is_quorum for source in sources)
        self._max_unacked = max_unacked
        self._subscriptions = Subscriptions(
            channels=channels,
            sources=sources,
            route_exchange=names.route,
            on_message=self.on_message,
        )
        self._isolation = CrashIsolation(
            slots=slots,
            subscriptions=self._subscriptions,
            hand_back=hand_back,
            announce_runs_alone=announce_runs_alone,
        )

    async def adjust(self) -> None:
        """Makes the subscriptions fit the work. The worker calls it often, never twice at once."""
        await self._apply_paused_queues()
        lone_job = self._isolation.lone_job
        if self.is_draining:
            await self._stop()
        elif lone_job is not None and not lone_job.is_settled:
            await self._make_way_for(lone_job)
        else:
            self._isolation.lone_job = None
            await self._adjust_prefetch()
            await self._release_reserved_slots()
            if await self._isolation.lets_jobs_start():
                self._unpause_slots()

    @property
    def slots_wait_for_adjust(self) -> bool:
        """Whether a slot that becomes free gets no job until `adjust` has run."""
        if self._subscriptions.prefetch < self._slots.size:
            return True
        return bool(self._slots.reserved() or self._isolation.leaving_suspects)

    async def has_backlog(self) -> bool:
        """Whether any job waits in a queue, or is here and not yet acknowledged."""
        return await self._subscriptions.has_ready() or bool(self.unsettled())

    async def start_last_batches(self) -> None:
        """If the queues are empty, lets no batch wait for more jobs."""
        if self._slots.gathering() and not await self._subscriptions.has_ready():
            self._slots.hurry_batches()

    def unsettled(self) -> list[Delivery]:
        return self._subscriptions.unsettled()

    def set_paused_queues(self, queues: set[str]) -> None:
        """Notes which queues are paused. The next `adjust` hands their jobs back."""
        paused = queues & self._queues
        if paused != self._subscriptions.paused:
            self._subscriptions.paused = paused
            self._paused_queues_changed = True
            self._slots.is_paused = True  # No job of those queues may start meanwhile.
            log.info("paused queues: %s", ", ".join(sorted(paused)) or "none")

    def give_up(self) -> None:
        """Drops the jobs that have not started, after the connection is lost.

        The broker delivers them again, except those that may be stranded. Those are handed back,
        which doubles them if they were not.
        """
        unstarted = self._slots.withdraw()
        lone_job = self._isolation.unstarted_lone_job
        if lone_job is not None and lone_job not in unstarted:
            unstarted.append(lone_job)
        for delivery in unstarted:
            if not delivery.is_from_inbox and self._subscriptions.may_be_stranded(delivery):
                self._hand_back(delivery)

    # Deliveries

    def on_message(
        self,
        acks: Acks[Delivery],
        source: Source,
        _: object,
        method: Any,
        properties: pika.BasicProperties,
        body: bytes,
    ) -> None:
        if source.foreign is None:
            delivery = Delivery(acks, method, source.queue, properties, body)
        else:
            delivery = ForeignDelivery(acks, method, source.foreign, properties, body)
        if is_anchor(properties.type, body):
            acks.ack([delivery.tag])
            return
        self._receive(delivery, self._isolation)
        # Jobs start only after all of this read from the socket, so that the most urgent is first.
        if not self._is_fill_scheduled:
            self._is_fill_scheduled = True
            asyncio.get_running_loop().call_soon(self._fill_slots)

    def _fill_slots(self) -> None:
        self._is_fill_scheduled = False
        self._slots.fill()

    # The steps of `adjust`

    async def _apply_paused_queues(self) -> None:
        while self._paused_queues_changed:
            self._paused_queues_changed = False
            await self._subscriptions.cancel()
            paused = self._subscriptions.paused
            await self._hand_back_waiting([d for d in self._slots.waiting() if d.queue in paused])

    async def _stop(self) -> None:
        await self._subscriptions.cancel()
        await self._hand_back_waiting(self._slots.waiting())
        self._isolation.hand_back_unstarted_lone_job()
        self.has_stopped = True

    async def _make_way_for(self, lone_job: Delivery) -> None:
        """Empties the worker for a job that must run alone, and starts the job once it is empty."""
        if lone_job.started_at is not None:
            return
        await self._subscriptions.cancel()
        await self._hand_back_waiting(self._slots.waiting())
        if await self._isolation.prepare_lone_start(lone_job) and not self.is_draining:
            self._slots.release(self._slots.reserved())
            self._slots.add(lone_job)
            self._unpause_slots()

    async def _adjust_prefetch(self) -> None:
        now = time.time()
        slow_jobs = sum(
            now - (delivery.started_at or now) > prefetch.SLOW_JOB_SECONDS
            for delivery in self._slots.occupants()
        )
        usable_slots = self._slots.size - slow_jobs
        extra = self._prefetch_policy.extra(usable_slots)
        batches = [work for work in self._slots.work() if isinstance(work, DeliveryBatch)]
        rooms = self._batch_room.by_queue(self._slots.gathering(), batches, usable_slots, now)
        self._slots.reserves_freed_slots = self._has_several_queues and not extra
        await self._shrink_prefetch(extra, rooms)
        await self._hand_back_waiting(await self._overdue(now))
        await self._grow_prefetch(extra, rooms)

    async def _shrink_prefetch(self, extra: int, rooms: dict[str, Room]) -> None:
        """Cancels subscriptions that fetch too much. `_grow_prefetch` makes smaller ones."""
        surplus_room = sum(
            max(given - 2 * rooms.get(queue, Room(0, 0)).wanted, 0)
            for queue, given in self._subscriptions.batch_room.items()
        )
        shrink = prefetch.should_shrink(
            prefetch=self._subscriptions.prefetch + surplus_room,
            slots=self._slots.size,
            extra=extra,
            held=len(self._slots),
            is_quorum=self._is_quorum,
        )
        if shrink is Shrink.YES or (
            shrink is Shrink.IF_QUEUES_HAVE_JOBS and await self._subscriptions.has_ready()
        ):
            await self._subscriptions.cancel()

    async def _grow_prefetch(self, extra: int, rooms: dict[str, Room]) -> None:
        # A new prefetch comes on top of what is held, so a queue that has enough here gets none.
        wanted = {queue: room.wanted for queue, room in rooms.items() if room.held <= room.wanted}
        given, most = self._subscriptions.batch_room, self._room() - self._subscriptions.prefetch
        if any(given.get(queue, 0) < min(jobs, most) for queue, jobs in wanted.items()):
            await self._subscriptions.cancel()
        larger = prefetch.larger_prefetch(
            prefetch=self._subscriptions.prefetch,
            slots=self._slots.size,
            extra=extra,
            held=len(self._slots),
            held_from_cancelled=self._held_from_cancelled(),
            unsettled=self._subscriptions.count_unsettled(),
        )
        if larger is None or self._room() <= self._subscriptions.prefetch < larger:
            return
        await self._subscriptions.cancel()
        if (larger := min(larger, self._room())) < 1:
            return
        if self._has_several_queues:
            self._slots.is_paused = True  # See each queue's most urgent job before any starts.
        most = self._room() - larger
        await self._subscriptions.subscribe(
            larger, {q: min(jobs, most) for q, jobs in wanted.items()}
        )
        if self._has_several_queues:
            for queue in self._queues - self._subscriptions.paused:
                await self._subscriptions.until_delivered(queue)

    def _room(self) -> int:
        """The largest prefetch that new subscriptions may have, beside what is unacknowledged."""
        return (self._max_unacked - self._subscriptions.count_unsettled()) // self._source_count

    def _held_from_cancelled(self) -> int:
        held = self._slots.occupants() + [d for d in self._slots.waiting() if not d.batch_size]
        return sum(map(self._subscriptions.came_from_cancelled, held))

    async def _overdue(self, now: float) -> list[Delivery]:
        """The jobs that have waited too long for a slot, and that another worker could run."""
        waiting = [delivery for delivery in self._slots.waiting() if not delivery.is_from_inbox]
        overdue = [d for d in waiting if now - d.waiting_since > prefetch.MAX_WAIT_SECONDS]
        # Other jobs have taken the slots while a batch was gathering. It starts next here, and
        # handed back it would go behind their whole backlog.
        ripe = [d for d in overdue if now < (d.gathers_until or 0) + _LONGEST_RIPE_SECONDS]
        for queue in {delivery.queue for delivery in ripe}:
            if await self._subscriptions.ready_count(queue):
                for delivery in ripe:
                    if delivery.queue == queue:
                        delivery.waiting_since = now
        overdue = [delivery for delivery in overdue if delivery.waiting_since != now]
        if overdue and self._has_several_queues:
            # To compare queues, a worker must hold the first job of each. It keeps such a job if
            # that starts next here and its queue has a backlog. Handed back, the job would go
            # behind the backlog for nothing, since other workers have enough to do.
            first_of_each_queue = {delivery.queue: delivery for delivery in reversed(waiting)}
            for queue, first in first_of_each_queue.items():
                is_next = first in overdue and not self._slots.was_overtaken(first)
                if is_next and await self._subscriptions.ready_count(queue):
                    first.waiting_since = now
                    overdue.remove(first)
        return overdue

    async def _release_reserved_slots(self) -> None:
        """Frees each reserved slot once the next job of its last job's queue has arrived.

        A queue sends its next job only after the ack, and that job may outrank those waiting here.
        """
        settled = [delivery for delivery in self._slots.reserved() if delivery.is_settled]
        for queue in {delivery.queue for delivery in settled} & self._queues:
            await self._subscriptions.until_delivered(queue)
        self._slots.release(settled)

    async def _hand_back_waiting(self, deliveries: list[Delivery]) -> None:
        """Hands back those of the deliveries that still wait for a slot."""
        if deliveries:
            await self._subscriptions.cancel()  # Or they would come straight back.
            chosen = set(deliveries)
            for delivery in self._slots.withdraw(lambda waiting: waiting in chosen):
                self._hand_back(delivery)

    def _unpause_slots(self) -> None:
        self._slots.is_paused = self.is_draining or self._paused_queues_changed
        self._slots.fill()
