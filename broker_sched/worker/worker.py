"""The life of a worker: it starts, consumes across lost connections, drains and closes.

The life of each job is in `lifecycle.py`.
"""

import asyncio
import contextlib
import contextvars
import logging
import math
import os
import socket
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from broker_sched.amqp import errors
from broker_sched.amqp.connection import Channel, ChannelSession, Connection
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.high_lane import HighLane
from broker_sched.amqp.publisher import Publisher
from broker_sched.amqp.reconnector import Reconnector
from broker_sched.amqp.topology import Names
from broker_sched.hooks import WorkerInfo
from broker_sched.hooks.loading import Plugins
from broker_sched.loops import BackgroundTasks, first_of, wait_for
from broker_sched.model.errors import ConfigError, nearest
from broker_sched.protocol.fleet import EARLY_RETRY_FIX
from broker_sched.settings import PREFIX, Settings
from broker_sched.tasks.loading import Locator
from broker_sched.tasks.registry import Registry
from broker_sched.worker.batching import BatchPublisher
from broker_sched.worker.consume import sources
from broker_sched.worker.consume.consumer import Consumer
from broker_sched.worker.consume.inbox import Inbox
from broker_sched.worker.consume.isolation import Redeliveries
from broker_sched.worker.consume.prefetch import PrefetchPolicy
from broker_sched.worker.delivery import Delivery
from broker_sched.worker.execute.runners import Runners
from broker_sched.worker.execute.slots import Slots
from broker_sched.worker.heartbeat import HeartbeatSender
from broker_sched.worker.lifecycle import JobLifecycle
from broker_sched.worker.notices import NoticeFollower
from broker_sched.worker.settle import Settler

log = logging.getLogger("broker_sched.worker")

_ADJUST_SECONDS = 0.05
"""How often, at least, the worker adjusts its consumer and reports its running jobs."""
_IN_TRANSIT_SECONDS = 1
_IDLE_POLL_SECONDS = 0.05
_BACKLOG = 16
_LINGER = 0.005
"""How long finished jobs wait for others, if `_BACKLOG` more are at hand."""
_DRAIN_POLL_SECONDS = 0.01
_LADDER_REPAIR_SECONDS = 5


class Worker:
    """Runs an app's jobs. Make it and use it on the event loop that is to own its connections."""

    def __init__(
        self,
        registry: Registry,
        settings: Settings,
        locator: Locator | None,
        queues: Sequence[str],
        concurrency: int,
    ) -> None:
        registry.check()
        self._name = f"{socket.gethostname()}:{os.getpid()}"
        self._registry = registry
        self._settings = settings
        self._names = Names(settings.namespace)
        plugins = Plugins(settings, registry.plugins).checked()
        added = sources.ask_plugins(plugins, queues, is_test=registry.is_under_test)
        self._known_queues = [*registry.queues(), *added._added]
        self._queues = list(dict.fromkeys([*(queues or registry.queues()), *added._added]))
        self._sources = sources.sources_of(
            self._queues,
            list(added._foreign.values()),
            self._names,
            is_quorum=settings.queue_type == "quorum",
        )
        self._max_unacked = settings.most_unacked - settings.most_unacked // 10
        """Of the queues' jobs. The rest is for notices and the inbox."""
        if len(self._sources) > self._max_unacked:
            raise ConfigError(f"{PREFIX}MAX_UNACKED is too low for {len(self._sources)} queues")
        self._high_lane = HighLane(self._names)
        self._ladder_repaired_at = -math.inf
        self._consumer: Consumer | None = None
        self._is_connected = False
        self._is_draining = False
        self._adjust_now = asyncio.Event()
        self._settling: asyncio.TimerHandle | None = None
        self.acked_batches = 0
        """Grows whenever the worker has acknowledged something."""

        loop = asyncio.get_running_loop()
        empty_context = contextvars.Context()  # Or the worker would log as the job that woke it.
        self.slots = Slots(
            concurrency,
            on_finished=lambda: loop.call_soon_threadsafe(self._on_finished, context=empty_context),
        )
        info = WorkerInfo(self._name, concurrency, settings, locator)
        self._runners = Runners(registry, plugins, info, self.slots)

        # Two connections, since a broker's alarm blocks the acks of one that publishes.
        name = f"worker {self._name}"
        self._reconnector = Reconnector(
            settings,
            name,
            lambda url: ChannelSession.open(url, name, self._declare),
            keeps_trying=True,
        )
        self._publisher = Publisher(settings, f"{name} (publishing)", self._declare_with_high_lane)
        self._notices = NoticeFollower(
            self._names.notices, self._publisher, self._on_notices, settings.most_unacked // 20
        )
        self._inbox = Inbox(self._names, settings.most_unacked // 20)
        self._heartbeat = HeartbeatSender(
            publisher=self._publisher,
            exchange=self._names.workers,
            slots=self.slots,
            inbox=self._inbox,
            name=self._name,
            queues=self._queues,
            routes=registry.routes(),
            limits=registry.limits(),
            has_batches=any(task.batch for task in registry.tasks.values()),
            durable={name for name, task in registry.tasks.items() if task.is_durable},
            holding=self._queues_held_back,
            pauses_of=self._notices.pauses_of,
        )
        self._background = BackgroundTasks()

        self._batches = BatchPublisher(
            publisher=self._publisher,
            names=self._names,
            worker_name=self._name,
            on_ack=self._on_ack,
        )
        self._settler = Settler(
            batches=self._batches,
            names=self._names,
            observers=self._runners.observers,
            unknown_task_timeout=settings.unknown_task_timeout,
            high_lane=self._high_lane,
            on_early_retry=self._on_early_retry,
        )
        self._redeliveries = Redeliveries()
        self._prefetch_policy = PrefetchPolicy()
        self._jobs = JobLifecycle(
            registry=registry,
            max_job_size=settings.max_job_size,
            notices=self._notices,
            redeliveries=self._redeliveries,
            slots=self.slots,
            runners=self._runners,
            settler=self._settler,
            prefetch_policy=self._prefetch_policy,
        )

    async def start(self) -> None:
        """Connects and starts the executors, or raises. Call `close` in either case."""
        session = await self._reconnector.get_within(self._settings.connect_timeout)
        await self._publisher.reconnector.get_within(self._settings.connect_timeout)
        await self._runners.start()
        with contextlib.suppress(ConnectionLost):  # `work` connects again.
            await self._inbox.declare(session.connection)
        await self._heartbeat.send(timeout=1)
        self._background.start(self._heartbeat.run())
        for queue in set(self._queues) - set(self._known_queues):
            log.warning("no task names queue %r%s", queue, nearest(queue, self._known_queues))
        log.info(
            "worker %s is ready: %d tasks, %d slots, queues %s",
            self._name,
            len(self._registry.tasks),
            self.slots.size,
            ", ".join(self._queues),
        )

    async def work(self) -> None:
        """Consumes, across lost connections, until it is cancelled."""
        while True:
            session = await self._reconnector.get()
            consumer = None
            try:
                consumer = self._consumer = self._new_consumer(await self._channels_of(session))
                await self._consume_until_lost(session, consumer)
            except ConnectionLost as lost:
                self._is_connected = False
                if lost.code == errors.ACCESS_REFUSED:
                    raise errors.permission_refused(lost) from None
                log.warning("worker %s lost the broker: %s", self._name, lost)
                was_refused = lost.code is not None
            await self._reconnector.close()
            if consumer is not None:
                consumer.give_up()
                self._redeliveries.connection_lost(consumer.unsettled())
            if was_refused:  # A queue is missing, or this node has no replica of the stream.
                self._reconnector.try_next_url()
                await asyncio.sleep(1)

    async def drain(self, grace: float | None, hurry: asyncio.Event) -> None:
        """Lets running jobs finish, and hands back the rest. `work` must still be running.

        It waits for running jobs until `grace` seconds have passed or `hurry` is set.
        """
        self._is_draining = True
        self.slots.is_paused = True
        self._heartbeat.set_draining()
        if self._consumer is not None:
            self._consumer.is_draining = True
        self._adjust_now.set()
        if running := len(self.slots.running()):
            limit = "" if grace is None else f" for up to {grace:g} s"
            log.info("draining%s; jobs running: %d", limit, running)
        await first_of(self._until_no_job_runs(), wait_for(hurry, grace))

        abandoned = self.slots.abandon()
        self._settle_finished()
        if abandoned:
            log.warning("unfinished jobs handed back, with no retry spent: %d", len(abandoned))
            await self._runners.interrupt()
        with contextlib.suppress(TimeoutError):  # Or what is handed back would come straight back.
            await asyncio.wait_for(self._until_consumer_stops(), self._settings.submit_timeout)
        for delivery in abandoned:
            self._settler.hand_back(delivery)
        if not await self._batches.finish(self._settings.submit_timeout):
            log.warning("the broker did not confirm the last outcomes; those jobs will run again")

    async def close(self) -> None:
        """Stops at once. The broker delivers again whatever a `drain` has not settled."""
        self.slots.withdraw()
        self.slots.abandon()
        self._stop_lingering()
        await self._batches.finish(0)
        await self._background.cancel()
        await self._heartbeat.stop()
        await self._reconnector.close()
        await self._publisher.reconnector.close()
        await self._runners.stop()

    @property
    def is_consuming(self) -> bool:
        return self._is_connected and not self._is_draining

    async def is_idle(self) -> bool:
        """Whether the queues are empty and no job is under way."""
        with contextlib.suppress(ConnectionLost):
            if self._consumer is not None and not await self._consumer.has_backlog():
                return not self._inbox.unsettled()
        return False

    async def until_idle(self) -> None:
        while not await self.is_idle():
            with contextlib.suppress(ConnectionLost):
                if self._consumer is not None:
                    await self._consumer.start_last_batches()
            await asyncio.sleep(_IDLE_POLL_SECONDS)

    # One connection

    async def _channels_of(self, session: ChannelSession) -> list[Channel]:
        """Opens the channels that consume jobs."""
        channels = [session.channel]
        while len(channels) < len(sources.by_channel(self._sources)):
            channels.append(await session.connection.channel())
        may_count = await session.connection.may_count(self._names.queue(self._queues[0]))
        for channel in channels:
            channel.may_count = may_count
        return channels

    def _new_consumer(self, channels: list[Channel]) -> Consumer:
        consumer = Consumer(
            channels=channels,
            max_unacked=self._max_unacked,
            sources=self._sources,
            names=self._names,
            slots=self.slots,
            prefetch_policy=self._prefetch_policy,
            receive=self._jobs.receive,
            hand_back=self._settler.hand_back,
            announce_runs_alone=self._notices.announce_runs_alone,
        )
        consumer.is_draining = self._is_draining
        return consumer

    async def _consume_until_lost(self, session: ChannelSession, consumer: Consumer) -> NoReturn:
        notices_channel = await session.connection.channel()
        await self._inbox.declare(session.connection)
        # The notices come first, so that no cancelled job starts.
        if self._settings.streams:
            await self._notices.follow_stream(notices_channel)
        else:
            await self._notices.follow_without_stream(notices_channel, self._heartbeat)
        await self._inbox.subscribe(consumer.on_message)
        following = asyncio.create_task(
            self._notices.keep_following(session.connection, notices_channel)
        )
        try:
            await self._adjust_until_lost(consumer, following)
        finally:
            following.cancel()
            await asyncio.gather(following, return_exceptions=True)

    async def _adjust_until_lost(
        self, consumer: Consumer, following: asyncio.Task[Any]
    ) -> NoReturn:
        while True:
            for channel in (*consumer.channels, *self._inbox.channels):
                channel.check_open()
            if following.done():
                following.result()
            self._adjust_now.clear()
            await consumer.adjust()
            self._is_connected = True
            self._jobs.report_running()
            self._redeliveries.forget_old_orphans()
            self._notices.forget_old()
            await wait_for(self._adjust_now, _ADJUST_SECONDS)

    async def _declare(self, connection: Connection) -> None:
        queues = {*self._queues, *self._registry.queues()}
        await connection.declare(self._settings, sorted(queues), if_allowed=True)
        await sources.declare_foreign(self._sources)

    async def _declare_with_high_lane(self, connection: Connection) -> None:
        await self._declare(connection)
        await self._high_lane.declare(connection)

    def _on_early_retry(self) -> None:
        self._heartbeat.count_early_retry()
        if time.monotonic() > self._ladder_repaired_at + _LADDER_REPAIR_SECONDS:
            self._ladder_repaired_at = time.monotonic()
            log.warning("a retry came back before its time, and waits again: %s", EARLY_RETRY_FIX)
            self._background.start(self._declare_again())

    async def _declare_again(self) -> None:
        """Restores the ladder's queues, if a policy has deleted them."""
        if (session := self._reconnector.current) is not None:
            with contextlib.suppress(ConnectionLost):  # The next connection declares them.
                await self._declare_with_high_lane(session.connection)

    def _queues_held_back(self, listed: set[Delivery]) -> set[str]:
        """The queues that may look empty only because their jobs are here, or going to and fro."""
        queues, self._settler.handed_back_to = self._settler.handed_back_to, set()
        if self._consumer is not None:
            a_moment_ago = time.time() - _IN_TRANSIT_SECONDS
            for delivery in self._consumer.unsettled():
                if delivery.picked_at < a_moment_ago and delivery not in listed:
                    queues.add(delivery.queue)
        return queues

    # What wakes the worker between two adjustments

    def _on_finished(self) -> None:
        """With a backlog at hand no slot waits for an ack, so more jobs may join the batch."""
        consumer = self._consumer
        has_backlog = len(self.slots) >= self.slots.size + _BACKLOG
        if not has_backlog or consumer is None or consumer.slots_wait_for_adjust:
            self._settle_finished()
        elif self._settling is None:
            self._settling = asyncio.get_running_loop().call_later(_LINGER, self._settle_finished)

    def _settle_finished(self) -> None:
        self._stop_lingering()
        self._jobs.settle_finished()
        self._adjust_if_slots_wait()

    def _stop_lingering(self) -> None:
        if self._settling is not None:
            self._settling.cancel()
            self._settling = None

    def _on_ack(self) -> None:
        self.acked_batches += 1
        self._adjust_if_slots_wait()

    def _on_notices(self) -> None:
        self._jobs.apply_cancels()
        if self._consumer is not None:
            self._consumer.set_paused_queues(self._notices.paused_queues)
        self._adjust_now.set()

    def _adjust_if_slots_wait(self) -> None:
        if self._consumer is not None and self._consumer.slots_wait_for_adjust:
            self._adjust_now.set()

    # What a drain waits for

    async def _until_no_job_runs(self) -> None:
        while self.slots.running():
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def _until_consumer_stops(self) -> None:
        while (consumer := self._consumer) is not None:
            if consumer.has_stopped or not all(channel.is_open for channel in consumer.channels):
                return
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
