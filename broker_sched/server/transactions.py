"""Runs writing transactions, and passes on what each one set in motion once it is committed."""

import asyncio
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from broker_sched.amqp.topology import Names
from broker_sched.builtin import tracing
from broker_sched.engine.follow_up import conclude
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.hooks.observers import Observers
from broker_sched.server import telling
from broker_sched.server.services.relay import Relay
from broker_sched.settings import Settings
from broker_sched.store.database import Database
from broker_sched.store.queries import outbox, stats

P = ParamSpec("P")
T = TypeVar("T")


class Transactions:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        relay: Relay,
        observers: Observers,
        on_commit: Callable[[UnitOfWork], None],
    ) -> None:
        self._database = database
        self._names = Names(settings.namespace)
        self._max_job_size = settings.max_job_size
        self._relay = relay
        self._observers = observers
        self._on_commit = on_commit
        self._spans = tracing.spans("broker-sched-server")

    async def run(
        self, work: Callable[Concatenate[UnitOfWork, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        def transact(
            connection: sa.Connection,
        ) -> tuple[T, UnitOfWork, str | None, Callable[[], None]]:
            turn = UnitOfWork(connection, self._names, self._max_job_size, self._spans)
            result = work(turn, *args, **kwargs)
            conclude(turn)
            stats.add(turn)
            lease = self._relay.lease_for(turn.messages)
            outbox.add(connection, turn.messages, lease)
            return result, turn, lease, telling.prepare(turn, self._observers)

        def pass_on(done: asyncio.Future[Any]) -> None:
            if not done.cancelled() and done.exception() is None:
                _, turn, lease, tell = done.result()
                self._relay.committed(turn.messages, lease)
                self._on_commit(turn)
                tell()

        # A thread cannot be cancelled, so what it commits has to be passed on in any case.
        writing = asyncio.ensure_future(self._database.write(transact))
        writing.add_done_callback(pass_on)
        return (await asyncio.shield(writing))[0]
