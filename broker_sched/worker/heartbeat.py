"""Tells the servers that this worker is there, and what it is doing."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable

from broker_sched.amqp.publisher import Publisher
from broker_sched.hooks.loading import version
from broker_sched.model import codec
from broker_sched.protocol.fleet import HEARTBEAT_SECONDS, MOST_LISTED, Heartbeat, Pause
from broker_sched.protocol.message import JSON, Message
from broker_sched.worker.execute.slots import Slots


class HeartbeatSender:
    def __init__(
        self,
        *,
        publisher: Publisher,
        exchange: str,
        slots: Slots,
        name: str,
        queues: list[str],
        tasks: list[str],
        holding: Callable[[], set[str]],
        pauses_of: Callable[[list[str]], list[Pause]],
    ) -> None:
        self._publisher = publisher
        self._exchange = exchange
        self._slots = slots
        self._holding = holding
        self._pauses_of = pauses_of
        self._heartbeat = Heartbeat(
            name=name,
            state="live",
            host=socket.gethostname(),
            version=version(),
            queues=queues[:MOST_LISTED],
            tasks=sorted(tasks)[:MOST_LISTED],
            slots=slots.size,
            busy=0,
            running=[],
            started_at=time.time(),
            sent_at=0,
        )

    async def run(self) -> None:
        """Sends heartbeats until it is cancelled."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self.send()

    def set_draining(self) -> None:
        self._heartbeat.state = "draining"

    async def stop(self) -> None:
        """Sends a last heartbeat, if the servers know this worker and the broker is there."""
        self._heartbeat.state = "stopped"
        session = self._publisher.reconnector.current
        if self._heartbeat.sent_at and session and session.is_open:
            await self.send(timeout=1)

    async def send(self, timeout: float = HEARTBEAT_SECONDS) -> None:
        """Sends one heartbeat. It gives up after `timeout`, as a late one would be untrue."""
        running = self._slots.running()
        self._heartbeat.busy = len(running)
        self._heartbeat.running = [delivery.id for delivery in running[:MOST_LISTED]]
        self._heartbeat.holding = sorted(self._holding())[:MOST_LISTED]
        self._heartbeat.pauses = self._pauses_of(self._heartbeat.queues)
        self._heartbeat.sent_at = time.time()
        body = codec.encode(self._heartbeat)
        message = Message(self._exchange, "", body, {"content_type": JSON}, best_effort=True)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._publisher.send([message]), timeout)
