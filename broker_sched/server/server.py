"""One server: its duties, and the connection that they share."""

import asyncio
import logging
import os
import socket

from broker_sched.amqp import faults
from broker_sched.amqp.connection import Connection
from broker_sched.amqp.faults import Lost
from broker_sched.amqp.link import Link
from broker_sched.amqp.publisher import Publisher
from broker_sched.amqp.topology import Names
from broker_sched.amqp.wire import Wire
from broker_sched.loops import first_of
from broker_sched.model.errors import ConfigError
from broker_sched.model.job import DEFAULT_QUEUE
from broker_sched.server.control import Control
from broker_sched.server.operations import Operations
from broker_sched.server.relay import Relay
from broker_sched.server.retention import remove_old_jobs
from broker_sched.server.tracker import Tracker
from broker_sched.server.waiters import Waiters
from broker_sched.settings import Settings
from broker_sched.store.database import Database
from broker_sched.store.outbox import Outgoing
from broker_sched.store.recording import Record

log = logging.getLogger("broker_sched.server")

_CLAIM_TRIES = 5


class AnotherServer(ConfigError):
    """The namespace has its server."""


class Server:
    """Made and used on the loop that owns its connections."""

    def __init__(self, settings: Settings, queues: list[str]) -> None:
        self._settings = settings
        self._queues = sorted({DEFAULT_QUEUE, *queues})
        self._names = Names(settings.namespace)
        self._database = Database(settings)
        name = f"server {socket.gethostname()}:{os.getpid()}"
        self._link = Link(
            settings, name, lambda url: Wire.open(url, name, self._claim), patient=True
        )
        self._publisher = Publisher(settings, f"{name} (publishing)", self._declare)
        self._relay = Relay(self._database, self._publisher)
        self._waiters = Waiters()
        self._tracker: Tracker | None = None

    async def start(self) -> None:
        """Raises if it cannot work. Call `close` in any case."""
        await self._link.get_within(self._settings.connect_timeout)
        await self._database.open()
        await self._publisher.link.get_within(self._settings.connect_timeout)
        log.info("server is ready: namespace %s in %s", self._names.namespace, self._database.place)

    async def work(self) -> None:
        """Runs, across lost connections, until it is cancelled."""
        await first_of(
            self._consume(), self._relay.run(), remove_old_jobs(self._database, self._settings)
        )

    async def caught_up(self) -> None:
        if self._tracker is not None:
            await self._tracker.caught_up()

    async def close(self) -> None:
        await self._link.close()
        await self._publisher.link.close()
        await self._database.close()

    async def _consume(self) -> None:
        while True:
            try:
                await self._serve(await self._link.get())
            except Lost as lost:
                if lost.code == faults.ACCESS_REFUSED:
                    raise faults.permission_refused(lost) from None
                log.warning("the server lost the broker: %s", lost)
            await self._link.close()

    async def _serve(self, wire: Wire) -> None:
        self._relay.wake()  # A commit may have outlived the duty that awaited it.
        channels = wire.channel, await wire.connection.channel()
        tracker = self._tracker = Tracker(channels, self._names, self._database, self._committed)
        operations = Operations(
            self._database, self._names, self._waiters, self._relay, tracker.caught_up
        )
        control = Control(await wire.connection.channel(), operations, self._publisher)
        await first_of(tracker.run(), control.run(self._names.control))

    def _committed(self, records: list[Record]) -> None:
        self._waiters.committed(records)
        if any(type(r) is Outgoing for r in records):
            self._relay.wake()

    async def _declare(self, connection: Connection) -> None:
        await connection.declare(self._names, self._queues)

    async def _claim(self, connection: Connection) -> None:
        """Two SQLite files would each get half of the records. An exclusive queue is the lock."""
        await self._declare(connection)
        for _ in range(_CLAIM_TRIES):  # The broker takes a moment to notice a killed server.
            channel = await connection.channel()
            try:
                await channel.call(
                    *(channel.pika.queue_declare, self._names.server),
                    exclusive=True,
                    arguments={"x-queue-type": "classic"},
                )
                return
            except Lost as lost:
                if lost.code != faults.RESOURCE_LOCKED:
                    raise faults.declaration_refused(lost) from None
            await asyncio.sleep(0.1)
        raise AnotherServer(
            f"another server is running in namespace {self._names.namespace!r}, and SQLite allows "
            "one: stop it first. If its machine died, the broker lets go within 30 s"
        )
