"""Tells the servers that this worker is there, and what it is doing."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable

from broker_sched.amqp.publisher import Publisher
from broker_sched.amqp.sizes import TooLarge
from broker_sched.hooks.loading import version
from broker_sched.loops import wait_for
from broker_sched.model import codec
from broker_sched.protocol.fleet import (
    BLOCKED,
    BLOCKED_FIX,
    HEARTBEAT_SECONDS,
    MOST_LISTED,
    DeclaredLimit,
    Heartbeat,
    Pause,
    TaskRoute,
)
from broker_sched.protocol.message import JSON, Message
from broker_sched.worker.consume.inbox import Inbox
from broker_sched.worker.delivery import Delivery
from broker_sched.worker.execute.slots import Slots

log = logging.getLogger("broker_sched.worker")


class HeartbeatSender:
    def __init__(
        self,
        *,
        publisher: Publisher,
        exchange: str,
        slots: Slots,
        inbox: Inbox,
        name: str,
        queues: list[str],
        routes: dict[str, TaskRoute],
        limits: list[DeclaredLimit],
        has_batches: bool,
        durable: set[str],
        holding: Callable[[set[Delivery]], set[str]],
        pauses_of: Callable[[list[str]], list[Pause]],
    ) -> None:
        self._publisher = publisher
        self._exchange = exchange
        self._slots = slots
        self._inbox = inbox
        self._holding = holding
        self._pauses_of = pauses_of
        self._has_news = asyncio.Event()
        self._waiting: set[Delivery] = set()
        """The jobs that were waiting for other jobs at the last heartbeat."""
        tasks = sorted(routes)[:MOST_LISTED]
        self._heartbeat = Heartbeat(
            name=name,
            state="live",
            host=socket.gethostname(),
            version=version(),
            queues=queues[:MOST_LISTED],
            tasks=tasks,
            durable=[task for task in tasks if task in durable],
            routes={task: routes[task] for task in tasks if routes[task] != TaskRoute()},
            limits=limits[:MOST_LISTED],
            slots=slots.size,
            busy=0,
            running=[],
            gathering=[] if has_batches else None,
            started_at=time.time(),
            sent_at=0,
        )

    async def run(self) -> None:
        """Sends heartbeats until it is cancelled."""
        while True:
            await wait_for(self._has_news, HEARTBEAT_SECONDS)
            self._has_news.clear()
            self._check_whether_blocked()
            await self.send()

    def set_draining(self) -> None:
        self._heartbeat.state = "draining"
        self._has_news.set()  # So that no broadcast counts on this worker any more.

    def count_early_retry(self) -> None:
        self._heartbeat.early_retries += 1

    def ask_for_notices(self, marker: str | None) -> None:
        """Has each heartbeat ask a server to repeat the notices, or with None stop asking."""
        self._heartbeat.asks_for_notices = marker

    async def stop(self) -> None:
        """Sends a last heartbeat, if the servers know this worker and the broker is there."""
        self._heartbeat.state = "stopped"
        session = self._publisher.reconnector.current
        if self._heartbeat.sent_at and session and session.is_open:
            await self.send(timeout=1)

    async def send(self, timeout: float = HEARTBEAT_SECONDS) -> None:
        """Sends one heartbeat. It gives up after `timeout`, as a late one would be untrue."""
        running = self._slots.running()
        self._heartbeat.busy = len(self._slots.occupants())
        self._heartbeat.running = [delivery.id for delivery in running[:MOST_LISTED]]
        gathering = self._slots.gathering()
        if self._heartbeat.gathering is not None:
            self._heartbeat.gathering = [delivery.id for delivery in gathering[:MOST_LISTED]]
        unlisted = {d.queue for d in (*running[MOST_LISTED:], *gathering[MOST_LISTED:])}
        holding = self._holding({*running, *gathering})
        self._heartbeat.holding = sorted(holding | unlisted)[:MOST_LISTED]
        self._heartbeat.pauses = self._pauses_of(self._heartbeat.queues)
        self._heartbeat.inbox = self._inbox.address
        # A shard goes on running after its connection is lost.
        held = {d.id for d in (*running, *self._inbox.unsettled()) if d.is_from_inbox}
        self._heartbeat.shards = None if self._inbox.is_full else sorted(held)
        self._heartbeat.sent_at = time.time()
        body = codec.encode(self._heartbeat)
        message = Message(self._exchange, "", body, {"content_type": JSON}, best_effort=True)
        try:
            await asyncio.wait_for(self._publisher.send([message]), timeout)
        except TimeoutError:
            pass
        except TooLarge as error:
            log.warning("the next heartbeats list no tasks, since this one is %s", error)
            self._heartbeat.tasks, self._heartbeat.routes, self._heartbeat.limits = [], None, []
            self._heartbeat.durable = []

    def _check_whether_blocked(self) -> None:
        """Warns if the same jobs have filled all slots with their waits since the last call."""
        before, self._waiting = self._waiting, {d for d in self._slots.occupants() if d.waits}
        is_blocked = len(before & self._waiting) == self._slots.size
        if is_blocked and not self._heartbeat.is_blocked:
            tasks = ", ".join(sorted({str(delivery.task_name) for delivery in self._waiting})[:5])
            log.warning("this worker %s (%s): %s", BLOCKED, tasks, BLOCKED_FIX)
        self._heartbeat.is_blocked = is_blocked
