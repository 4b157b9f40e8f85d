"""Runs writing transactions, and passes on what each one set in motion once it is committed."""

import asyncio
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from broker_sched.amqp.topology import Names
from broker_sched.server.relay import Relay
from broker_sched.settings import Settings
from broker_sched.store import outbox
from broker_sched.store.consequences import conclude
from broker_sched.store.database import Database
from broker_sched.store.turn import Turn

P = ParamSpec("P")
T = TypeVar("T")


class Turns:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        relay: Relay,
        on_commit: Callable[[Turn], None],
    ) -> None:
        self._database = database
        self._names = Names(settings.namespace)
        self._max_job_size = settings.max_job_size
        self._relay = relay
        self._on_commit = on_commit

    async def take(
        self, work: Callable[Concatenate[Turn, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        def transact(connection: sa.Connection) -> tuple[T, Turn, str | None]:
            turn = Turn(connection, self._names, self._max_job_size)
            result = work(turn, *args, **kwargs)
            conclude(turn)
            lease = self._relay.lease_for(turn.messages)
            outbox.add(connection, turn.messages, lease)
            return result, turn, lease

        def pass_on(done: asyncio.Future[tuple[T, Turn, str | None]]) -> None:
            if not done.cancelled() and done.exception() is None:
                _, turn, lease = done.result()
                self._relay.committed(turn.messages, lease)
                self._on_commit(turn)

        # A thread cannot be cancelled, so what it commits has to be passed on in any case.
        writing = asyncio.ensure_future(self._database.write(transact))
        writing.add_done_callback(pass_on)
        return (await asyncio.shield(writing))[0]
