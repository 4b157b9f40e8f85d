"""One worker: the life of a job from delivery to acknowledgement, and the drain at the end."""

import asyncio
import contextlib
import contextvars
import logging
import os
import socket
import time
from collections.abc import Sequence

from broker_sched.amqp import errors
from broker_sched.amqp.connection import ChannelSession, Connection
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.publisher import Publisher
from broker_sched.amqp.reconnector import Reconnector
from broker_sched.amqp.topology import Names
from broker_sched.hooks import WorkerInfo
from broker_sched.loops import BackgroundTasks, first_of, wait_for
from broker_sched.model.errors import nearest
from broker_sched.model.job import needs_admission
from broker_sched.model.outcome import Outcome, failure
from broker_sched.model.states import Reason
from broker_sched.settings import Settings
from broker_sched.tasks.loading import Locator
from broker_sched.tasks.registry import Registry
from broker_sched.worker import settle
from broker_sched.worker.batching import Settler
from broker_sched.worker.consume import isolation
from broker_sched.worker.consume.consumer import Intake
from broker_sched.worker.consume.prefetch import PrefetchPolicy
from broker_sched.worker.delivery import CANCELLED, Delivery
from broker_sched.worker.execute.runners import Runners
from broker_sched.worker.execute.slots import Slots
from broker_sched.worker.heartbeat import HeartbeatSender
from broker_sched.worker.notices import NoticeFollower

log = logging.getLogger("broker_sched.worker")

_TICK = 0.05


class Worker:
    """Made and used on the loop that owns its connections."""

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
        self._queues = list(dict.fromkeys(queues)) or registry.queues()
        loop = asyncio.get_running_loop()
        no_job = contextvars.Context()  # Or the worker would log as the job that woke it.
        self.slots = Slots(
            concurrency, lambda: loop.call_soon_threadsafe(self._collect, context=no_job)
        )
        info = WorkerInfo(self._name, concurrency, settings, locator)
        self._runners = Runners(registry, info, self.slots)
        name = f"worker {self._name}"
        self._reconnector = Reconnector(
            settings,
            name,
            lambda url: ChannelSession.open(url, name, self._declare),
            keeps_trying=True,
        )
        self._publisher = Publisher(settings, f"{name} (publishing)", self._declare)
        self._settler = Settler(self._publisher, self._names.events, self._name, self._on_ack)
        self._heart = HeartbeatSender(
            *(self._publisher, self._names.workers, self.slots),
            *(self._name, self._queues, list(registry.tasks)),
        )
        self._beating = BackgroundTasks()
        self._observers = self._runners.observers
        self._rules = settle.Rules(self._names, settings.unknown_task_timeout)
        self._redeliveries = isolation.Redeliveries()
        self._pace = PrefetchPolicy()
        self._notices = NoticeFollower(self._names.notices, self._publisher, self._heed_notices)
        self._intake: Intake | None = None
        self._is_attached = self._is_draining = False
        self.acks = 0
        """How often it has acknowledged something."""
        self._nudge = asyncio.Event()

    # The life of a job

    def _admit(self, delivery: Delivery, redelivered: bool) -> None:
        intake = self._intake
        assert intake is not None
        problem = delivery.read(self._settings.max_job_size)
        if not redelivered:
            self._redeliveries.streak = 0
        elif self._redeliveries.adopt(delivery):
            return
        job, job_headers = delivery.job, delivery.job_headers
        if problem is not None or job is None:
            assert problem is not None
            self._refuse(delivery, problem.reason, str(problem))
            return
        task = delivery.task = self._registry.tasks.get(job.task)
        delivery.is_cancelled = self._notices.has_cancelled(delivery)
        needs = task.permits_for(job) if task and task.limits and not job_headers.granted else []
        if needs_admission(job) and not job_headers.admitted:
            self._settler.settle(delivery, self._rules.passed_on(delivery, needs))
        elif veto := delivery.cancelled_or_expired():
            self._settle(delivery, veto, delivery.picked_at)
        elif needs:
            self._settler.settle(delivery, self._rules.passed_on(delivery, needs))
        elif redelivered and self._redeliveries.suspects(delivery, self._notices.ran_alone):
            intake.hold_until_settled(delivery)
            self._hand_back(delivery, suspected=True)
        elif task is None:
            hint = nearest(job.task, self._registry.tasks)
            self._refuse(delivery, Reason.UNKNOWN_TASK, f"no task is named {job.task!r}{hint}")
        elif job_headers.suspect >= isolation.GUILTY:
            self._refuse(delivery, Reason.CRASHED, "workers kept dying while it ran alone")
        else:
            delivery.timeout = job.timeout or task.timeout
            delivery.runner = self._runners.pick(
                task.executor_for(delivery.timeout),
                isolate=job_headers.suspect >= isolation.ISOLATED,
            )
            if job_headers.suspect >= isolation.SOLITARY:
                intake.run_alone(delivery)
            else:
                self.slots.add(delivery)

    def _heed_notices(self) -> None:
        for delivery in self.slots.waiting() + self.slots.running():
            if not delivery.is_cancelled and self._notices.has_cancelled(delivery):
                delivery.is_cancelled = True
                delivery.runner.cancel(delivery)
        for delivery in self.slots.withdraw(lambda waiting: waiting.is_cancelled):
            self._settle(delivery, CANCELLED, time.time())
        if self._intake is not None:
            self._intake.set_paused(self._notices.paused)
        self._nudge.set()

    def _collect(self) -> None:
        finished = self.slots.collect()
        seconds, size = 0.0, 0
        for delivery, outcome, finished_at in finished:
            seconds += finished_at - (delivery.started_at or finished_at)
            size += len(delivery.body) + len(outcome.result)
            self._settle(delivery, outcome, finished_at)
        self._settler.flush()
        self._pace.observe(len(finished), seconds, size)
        self._nudge_if_tight()

    def _on_ack(self) -> None:
        self.acks += 1
        self._nudge_if_tight()

    def _nudge_if_tight(self) -> None:
        if self._intake is not None and self._intake.is_tight:
            self._nudge.set()

    def _refuse(self, delivery: Delivery, reason: Reason, message: str) -> None:
        self._settle(delivery, failure(reason, message), delivery.picked_at)

    def _settle(self, delivery: Delivery, outcome: Outcome, now: float) -> None:
        event, _ = ended = self._rules.ended(delivery, outcome, now)
        self._settler.settle(delivery, ended)
        # A wait for a newer worker is no failure, and has no end.
        if event and event.state in self._observers.states and event.finished_at:
            meta = delivery.job.meta if delivery.job else None
            self._observers.ended(event, meta, len(delivery.body))

    def _hand_back(self, delivery: Delivery, *, suspected: bool = False) -> None:
        self._settler.settle(delivery, self._rules.handed_back(delivery, suspected=suspected))

    def _report_running(self) -> None:
        """Once a tick, so that a job which ends sooner needs one event and not two."""
        if self._settler.is_backed_up:
            return  # Progress must not pile up while the broker is away or blocks.
        for delivery in self.slots.running():
            is_news = not delivery.updates or delivery.progress is not delivery.reported
            if is_news and delivery.may_show_as_running:
                delivery.reported = delivery.progress
                self._settler.report(delivery.running_event())
                delivery.updates += 1

    # The life of the worker

    async def start(self) -> None:
        """Raises if it cannot work. Call `close` in any case."""
        await self._reconnector.get_within(self._settings.connect_timeout)
        await self._publisher.reconnector.get_within(self._settings.connect_timeout)
        await self._runners.start()
        await self._heart.beat(1)
        self._beating.start(self._heart.run())
        for queue in set(self._queues) - set(known := self._registry.queues()):
            log.warning("no task names queue %r%s", queue, nearest(queue, known))
        log.info(
            "worker %s is ready: %d tasks, %d slots, queues %s",
            *(self._name, len(self._registry.tasks), self.slots.size, ", ".join(self._queues)),
        )

    async def work(self) -> None:
        """Consumes, across lost connections, until it is cancelled."""
        while True:
            session = await self._reconnector.get()
            channel = session.channel
            intake = self._intake = Intake(
                *(channel, self._queues, self._names, self.slots, self._pace),
                *(self._admit, self._hand_back, self._notices.tell_runs_alone),
                is_quorum=self._settings.queue_type == "quorum",
            )
            intake.is_draining = self._is_draining
            try:
                stream = await session.connection.channel()
                await self._notices.follow(stream)
                while True:
                    channel.check_open()
                    stream.check_open()
                    self._nudge.clear()
                    await intake.adjust()
                    self._is_attached = True
                    self._report_running()
                    self._redeliveries.forget_old()
                    await wait_for(self._nudge, _TICK)
            except ConnectionLost as lost:
                self._is_attached = False
                if lost.code == errors.ACCESS_REFUSED:
                    raise errors.permission_refused(lost) from None
                log.warning("worker %s lost the broker: %s", self._name, lost)
                is_refused = lost.code is not None
            await self._reconnector.close()
            intake.give_up()
            self._redeliveries.connection_lost(list(intake.acks.unsettled.values()))
            if is_refused:  # A queue is missing, or this node has no replica of the stream.
                self._reconnector.try_next_url()
                await asyncio.sleep(1)

    @property
    def is_consuming(self) -> bool:
        return self._is_attached and not self._is_draining

    async def until_idle(self) -> None:
        """Returns once the queues are empty and no job is under way."""
        while not await self.is_idle():
            await asyncio.sleep(_TICK)

    async def is_idle(self) -> bool:
        with contextlib.suppress(ConnectionLost):
            return self._intake is not None and not await self._intake.has_backlog()
        return False

    async def drain(self, grace: float | None, hurry: asyncio.Event) -> None:
        """Lets running jobs finish and hands back the rest. `work` must still be running."""
        self._is_draining = self.slots.is_paused = True
        self._heart.drain()
        if self._intake is not None:
            self._intake.is_draining = True
        self._nudge.set()
        if running := len(self.slots.running()):
            limit = "" if grace is None else f" for up to {grace:g} s"
            log.info("draining%s; jobs running: %d", limit, running)
        await first_of(self._until_none_runs(), wait_for(hurry, grace))
        abandoned = self.slots.abandon()
        self._collect()
        if abandoned:
            log.warning("unfinished jobs handed back, with no retry spent: %d", len(abandoned))
            await self._runners.interrupt()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._until_let_go(), self._settings.submit_timeout)
        for delivery in abandoned:
            self._hand_back(delivery)
        if not await self._settler.finish(self._settings.submit_timeout):
            log.warning("the broker did not confirm the last outcomes; those jobs will run again")

    async def close(self) -> None:
        self.slots.withdraw()
        self.slots.abandon()
        await self._settler.finish(0)
        await self._beating.cancel()
        await self._heart.stop()
        await self._reconnector.close()
        await self._publisher.reconnector.close()
        await self._runners.stop()

    async def _until_none_runs(self) -> None:
        while self.slots.running():
            await asyncio.sleep(_TICK / 5)

    async def _until_let_go(self) -> None:
        while (intake := self._intake) and intake.acks.channel.is_open and not intake.has_let_go:
            await asyncio.sleep(_TICK / 5)

    async def _declare(self, connection: Connection) -> None:
        queues = {*self._queues, *self._registry.queues()}
        await connection.declare(self._settings, sorted(queues), if_allowed=True)
