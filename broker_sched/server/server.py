"""One server: its duties, and the connection that they share."""

import asyncio
import contextlib
import logging
import os
import socket

from broker_sched.amqp import faults
from broker_sched.amqp.connection import Connection
from broker_sched.amqp.faults import Lost
from broker_sched.amqp.publisher import Publisher
from broker_sched.amqp.reconnector import Link
from broker_sched.amqp.sessions import Wire
from broker_sched.amqp.topology import Names
from broker_sched.client.session import Session
from broker_sched.client.submitting import Sealer
from broker_sched.client.transport import PikaLine
from broker_sched.engine.schedules import definitions as schedules
from broker_sched.engine.unit_of_work import Turn
from broker_sched.hooks.loading import Plugins
from broker_sched.hooks.observers import Observers
from broker_sched.loops import Chores, first_of
from broker_sched.protocol.requests import SyncSchedules
from broker_sched.server.broker_session import Attachment
from broker_sched.server.count_cache import Census
from broker_sched.server.metrics import Metrics
from broker_sched.server.namespace_lock import claim
from broker_sched.server.operations import carry_out
from broker_sched.server.operations.context import Context
from broker_sched.server.patience import patiently
from broker_sched.server.services.clock import Clock
from broker_sched.server.services.peers import Peers
from broker_sched.server.services.pruner import keep_notices, remove_old_jobs
from broker_sched.server.services.relay import Relay
from broker_sched.server.services.responder import Control
from broker_sched.server.services.tracker import Tracker
from broker_sched.server.services.worker_registry import Roster
from broker_sched.server.transactions import Turns
from broker_sched.server.waiters import Waiters
from broker_sched.store.database import Database
from broker_sched.tasks import loading

log = logging.getLogger("broker_sched.server")

_LAST_PUBLISH = 3


class Server:
    """Made and used on the loop that owns its connections."""

    def __init__(self, app: loading.BaseApp) -> None:
        self._app = app
        settings = self._settings = app._settings
        self._queues = app._registry.queues()
        self._observers = Observers(Plugins(settings, app._registry.plugins).checked())
        self._names = Names(settings.namespace)
        self._database = Database(settings)
        name = f"server {socket.gethostname()}:{os.getpid()}"
        self._link = Link(
            settings, name, lambda url: Wire.open(url, name, self._claim), patient=True
        )
        self._publisher = Publisher(settings, f"{name} (publishing)", self._declare)
        self._relay = Relay(self._database, self._publisher)
        self._turns = Turns(self._database, settings, self._relay, self._observers, self._committed)
        self._relaying = Chores()
        self._clock = Clock()
        self._waiters = Waiters()
        self._peers: Peers | None = None
        self.has_started = False
        self.metrics = Metrics()
        sealer = Sealer(settings)
        sealer.plugins = app._registry.plugins
        self.context: Context = Context(
            *(name.removeprefix("server "), self._names, self._database, self._turns),
            *(self._waiters, Census(self._database), self._queues, sealer),
            Session(settings, PikaLine.connect, set(self._queues)),
            lambda op, params: carry_out(self.context, op, params),
        )

    async def start(self) -> None:
        """Raises if it cannot work. Call `close` in any case."""
        seconds = self._settings.connect_timeout
        # A refused server must leave no SQLite file, and one on PostgreSQL needs its number first.
        if not self._database.is_shared:
            await self._link.get_within(seconds)
        await self._database.open(seconds)
        await self._link.get_within(seconds)
        await self._publisher.link.get_within(seconds)
        # Before the clock, or a deleted schedule would fire once more.
        await self._sync(loading.declared(self._app))
        self.has_started = True
        log.info("server is ready: namespace %s in %s", self._names.namespace, self._database.place)

    async def _sync(self, declared: SyncSchedules) -> None:
        done = await patiently(
            lambda: self._turns.take(schedules.sync, declared.app, declared.schedules)
        )
        if done.changed or done.removed:
            log.info(
                "schedules of %s: %d changed, %d removed", declared.app, done.changed, done.removed
            )

    async def work(self) -> None:
        """Runs, across lost connections, until it is cancelled."""
        self._relaying.start(self._relay.run())  # It outlives the others, to finish in `close`.
        await first_of(
            self._consume(),
            self._clock.run(self._database, self._turns, self._relay),
            remove_old_jobs(self._database, self._settings),
            keep_notices(self._turns),
            self.context.census.keep(),
            self._relaying.wait(),
        )

    async def caught_up(self) -> None:
        if self.context.attachment is not None:
            await self.context.caught_up()

    async def settle(self) -> None:
        """Returns once all that has arrived is recorded, and what that released is published."""
        await self.caught_up()
        await self._relay.until_idle()

    async def close(self) -> None:
        await self._link.close()
        if self._relaying:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._relay.until_idle(), _LAST_PUBLISH)
            await self._relaying.cancel()
            await self._relay.finish()
        await self._publisher.link.close()
        await self.context.session.close()
        await self._database.close()
        await asyncio.to_thread(self._observers.close)

    async def _consume(self) -> None:
        while True:
            try:
                await self._serve(await self._link.get())
            except Lost as lost:
                if lost.code == faults.ACCESS_REFUSED:
                    raise faults.permission_refused(lost) from None
                log.warning("the server lost the broker: %s", lost)
            finally:
                self._peers = self.context.attachment = None
            await self._link.close()

    async def _serve(self, wire: Wire) -> None:
        dead, requests, gossip, beats = [await wire.connection.channel() for _ in range(4)]
        tracker = Tracker((wire.channel, dead), self._names, self._turns)
        roster = Roster(beats, self._names.workers, self._database)
        self.context.attachment = Attachment(wire.connection, tracker, roster)
        duties = [
            tracker.run(),
            roster.run(),
            Control(requests, self.context, self._publisher).run(self._names.control),
        ]
        if self._database.is_shared:
            self._peers = Peers(
                gossip, self._names, self._publisher, self._waiters.wake, tracker.settled
            )
            tracker.others_caught_up = self._peers.caught_up
            duties.append(self._peers.run())
        await first_of(*duties)

    def _committed(self, turn: Turn) -> None:
        self._waiters.wake(turn.ended)
        self._clock.expect(turn.due_at)
        self.metrics.observe(turn)
        if self._peers is not None:
            self._peers.tell_ended(turn.ended)

    async def _declare(self, connection: Connection) -> None:
        await connection.declare(self._settings, self._queues)

    async def _claim(self, connection: Connection) -> None:
        await self._declare(connection)
        store = self._database.number if self._database.is_shared else None
        await claim(connection, self._names, self._settings.queue_type, store)
