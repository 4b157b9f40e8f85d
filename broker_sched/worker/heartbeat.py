"""Tells the servers that this worker is there, and what it is doing."""

import asyncio
import contextlib
import socket
import time

from broker_sched.amqp.publisher import Publisher
from broker_sched.hooks.loading import version
from broker_sched.model import codec
from broker_sched.protocol.fleet import HEARTBEAT_SECONDS, MOST_LISTED, Heartbeat
from broker_sched.protocol.message import JSON, Message
from broker_sched.worker.execute.slots import Slots


class HeartbeatSender:
    def __init__(
        self,
        publisher: Publisher,
        exchange: str,
        slots: Slots,
        name: str,
        queues: list[str],
        tasks: list[str],
    ) -> None:
        self._publisher = publisher
        self._exchange = exchange
        self._slots = slots
        self._beat = Heartbeat(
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
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self.beat()

    def drain(self) -> None:
        self._beat.state = "draining"

    async def stop(self) -> None:
        self._beat.state = "stopped"
        if (
            self._beat.sent_at
            and (session := self._publisher.reconnector.current)
            and session.is_open
        ):
            await self.beat(1)

    async def beat(self, seconds: float = HEARTBEAT_SECONDS) -> None:
        running = self._slots.running()
        self._beat.busy, self._beat.sent_at = len(running), time.time()
        self._beat.running = [delivery.id for delivery in running[:MOST_LISTED]]
        message = Message(
            self._exchange, "", codec.encode(self._beat), {"content_type": JSON}, True
        )
        with contextlib.suppress(TimeoutError):  # A late one would say what is no longer true.
            await asyncio.wait_for(self._publisher.send([message]), seconds)
