"""One server: its services, and the broker connection that they share."""

import asyncio
import contextlib
import logging
import os
import socket

from broker_sched.amqp import errors
from broker_sched.amqp.connection import ChannelSession, Connection
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.high_lane import HighLane
from broker_sched.amqp.publisher import Publisher
from broker_sched.amqp.reconnector import Reconnector
from broker_sched.amqp.topology import Names
from broker_sched.client.session import ClientSession
from broker_sched.client.submitting import MessageBuilder
from broker_sched.client.transport import PikaTransport
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.hooks.loading import Plugins
from broker_sched.hooks.observers import Observers
from broker_sched.loops import BackgroundTasks, first_of
from broker_sched.protocol.requests import SyncSchedules
from broker_sched.server.batch_consumer import BatchConsumer
from broker_sched.server.broker_session import BrokerSession
from broker_sched.server.count_cache import CountCache
from broker_sched.server.health import Health
from broker_sched.server.metrics import Metrics
from broker_sched.server.namespace_lock import lock_namespace
from broker_sched.server.operations import carry_out
from broker_sched.server.operations.context import Context
from broker_sched.server.operations.schedules import realign_corrected, sync_checked
from broker_sched.server.rescuer import broker_marker
from broker_sched.server.rescuer.service import Rescuer
from broker_sched.server.responder import Responder
from broker_sched.server.services.broker_watch import BrokerWatch
from broker_sched.server.services.clock import Clock
from broker_sched.server.services.continuer import Continuer
from broker_sched.server.services.peers import Peers
from broker_sched.server.services.pruner import prune_and_repeat_notices, prune_old_rows
from broker_sched.server.services.relay import Relay
from broker_sched.server.services.task_counter import TaskCounter
from broker_sched.server.services.tracker import Tracker
from broker_sched.server.services.worker_registry import WorkerRegistry
from broker_sched.server.transactions import Transactions
from broker_sched.server.waiters import Waiters
from broker_sched.store.database import Database, until_available
from broker_sched.store.queries import continuations
from broker_sched.tasks import loading

log = logging.getLogger("broker_sched.server")

_LAST_PUBLISH_SECONDS = 3


class Server:
    """A server. It must be made and used on the event loop that owns its connections."""

    def __init__(self, app: loading.BaseApp) -> None:
        self._app = app
        settings = self._settings = app._settings
        self._queues = app._registry.queues()
        plugins = Plugins(settings, app._registry.plugins).checked()
        plugins.activate("server")
        self._observers = Observers(plugins)
        self._names = Names(settings.namespace)
        self._high_lane = HighLane(self._names)
        self._database = Database(settings)
        name = f"server {socket.gethostname()}:{os.getpid()}"
        self._reconnector = Reconnector(
            settings,
            name,
            lambda url: ChannelSession.open(url, name, self._declare_and_lock),
            keeps_trying=True,
        )
        self._publisher = Publisher(settings, f"{name} (publishing)", self._declare)
        health = Health()
        self._relay = Relay(self._database, self._publisher, health)
        self._transactions = Transactions(
            self._database,
            settings,
            self._observers,
            health,
            lease_for=self._relay.lease_for,
            on_commit=self._after_commit,
        )
        self._relaying = BackgroundTasks()
        self._clock = Clock()
        self._continuer = Continuer()
        self._waiters = Waiters()
        self._peers: Peers | None = None
        self.has_started = False
        self.metrics = Metrics()
        builder = MessageBuilder(settings)
        builder.plugins = app._registry.plugins
        self.context: Context = Context(
            name=name.removeprefix("server "),
            names=self._names,
            database=self._database,
            transactions=self._transactions,
            waiters=self._waiters,
            counts=CountCache(self._database),
            queues=self._queues,
            routes=app._registry.routes(),
            limits=app._registry.limits(),
            builder=builder,
            session=ClientSession(settings, PikaTransport.connect, set(self._queues)),
            carry_out=lambda op, params: carry_out(self.context, op, params),
            health=health,
            until_relayed=self._relay.until_relayed,
            broker_watch=BrokerWatch(self._publisher, self._names),
            task_counter=TaskCounter(self._database),
        )

    async def start(self) -> None:
        """Connects to the broker and the store, or raises. Call `close` in any case."""
        seconds = self._settings.connect_timeout
        # A refused server must leave no SQLite file, and one on PostgreSQL needs its number first.
        if not self._database.is_shared:
            await self._reconnector.get_within(seconds)
        await self._database.open(seconds)
        await self._reconnector.get_within(seconds)
        await self._publisher.reconnector.get_within(seconds)
        # Before the clock, or a deleted schedule would fire once more.
        await until_available(lambda: realign_corrected(self.context))
        await self._sync_schedules(loading.declared(self._app))
        self.has_started = True
        log.info("server is ready: namespace %s in %s", self._names.namespace, self._database.place)

    async def _sync_schedules(self, declared: SyncSchedules) -> None:
        done = await until_available(lambda: sync_checked(self.context, declared))
        if done.changed or done.removed:
            log.info(
                "schedules of %s: %d changed, %d removed", declared.app, done.changed, done.removed
            )

    async def work(self) -> None:
        """Runs, across lost connections, until it is cancelled."""
        self._relaying.start(self._relay.run())  # It outlives the others, to finish in `close`.
        await first_of(
            self._consume(),
            self._clock.run(self._database, self._transactions, self._relay),
            self._continuer.run(self._database, self._transactions, self._relay),
            Rescuer(self.context).run(),
            self.context.broker_watch.run(),
            self.context.task_counter.run(),
            prune_old_rows(self._database, self._transactions, self._settings),
            self.context.counts.run(),
            self._relaying.wait(),
        )

    async def catch_up(self) -> None:
        """Returns once all that the broker has confirmed is recorded, if there is a connection."""
        if self.context.broker is not None:
            await self.context.catch_up()

    async def until_idle(self) -> None:
        """Catches up, and then waits until whatever follows from that is published."""
        await self.catch_up()
        while await self._database.read(continuations.has_work):
            await asyncio.sleep(0.01)
        await self._relay.until_idle()

    async def close(self) -> None:
        await self._reconnector.close()
        if self._relaying:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._relay.until_idle(), _LAST_PUBLISH_SECONDS)
            await self._relaying.cancel()
            await self._relay.finish()
            await asyncio.wait([self.context.task_counter.flush_soon()], timeout=1)
        await self._publisher.reconnector.close()
        await self.context.session.close()
        await self._database.close()
        await asyncio.to_thread(self._observers.close)

    async def _consume(self) -> None:
        while True:
            try:
                await self._serve(await self._reconnector.get())
            except ConnectionLost as lost:
                if lost.code == errors.ACCESS_REFUSED:
                    raise errors.permission_refused(lost) from None
                log.warning("the server lost the broker: %s", lost)
            finally:
                self._peers = self.context.broker = None
            await self._reconnector.close()

    async def _serve(self, session: ChannelSession) -> None:
        """Runs the services that consume from the broker, until the connection is lost."""
        open_channel = session.connection.channel
        is_quorum = self._settings.queue_type == "quorum"
        tenth = self._settings.most_unacked // 10  # All consumers share one connection.
        tracker = Tracker(
            channel=session.channel,
            dead_letter_channel=await open_channel(),
            names=self._names,
            database=self._database,
            transactions=self._transactions,
            is_quorum=is_quorum,
            max_unacked=8 * tenth,
        )
        heartbeats = BatchConsumer(
            await open_channel(), self._names.workers, is_quorum=is_quorum, max_unacked=tenth
        )
        registry = WorkerRegistry(
            heartbeats, self._database, self._transactions, self.context.broker_watch
        )
        responder = Responder(await open_channel(), self.context, self._publisher, tenth)
        services: list[Tracker | WorkerRegistry | Responder | Peers] = [
            tracker,
            registry,
            responder,
        ]
        if self._database.is_shared:
            self._peers = Peers(
                channel=await open_channel(),
                names=self._names,
                publisher=self._publisher,
                on_finished=self._waiters.wake,
                flush_tracker=tracker.flush,
            )
            tracker.peers = self._peers
            services.append(self._peers)
        broker = self.context.broker = BrokerSession(session.connection, tracker, registry)

        async def restore_what_the_broker_lost() -> None:
            # Beside the services, so that they answer while the database is away.
            await broker_marker.check(session.connection, self._names, self._database)
            broker.is_marker_checked = True
            await prune_and_repeat_notices(self._transactions)

        await first_of(restore_what_the_broker_lost(), *(service.run() for service in services))

    def _after_commit(self, work: UnitOfWork, lease: str | None) -> None:
        self._relay.committed(work.messages, lease)
        self._waiters.wake(work.finished_ids)
        self._clock.wake_at(work.earliest_timer)
        if work.has_left_work:
            self._continuer.wake()
        self.metrics.observe(work)
        self.context.task_counter.observe(work.ended_by_workers, work.now)
        if self._peers is not None:
            self._peers.announce_finished(work.finished_ids)

    async def _declare(self, connection: Connection) -> None:
        await connection.declare(self._settings, self._queues)

    async def _declare_and_lock(self, connection: Connection) -> None:
        await self._declare(connection)
        store = self._database.number if self._database.is_shared else None
        await lock_namespace(connection, self._names, self._settings.queue_type, store)
        await self._high_lane.declare(connection)
