"""Runs the engine's decisions in transactions, and acts on each one once it is committed."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from broker_sched.amqp.topology import Names
from broker_sched.engine import follow_up
from broker_sched.engine.unit_of_work import UnitOfWork, is_concurrent
from broker_sched.engine.workflows import runs
from broker_sched.hooks.observers import Observers
from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import read_job
from broker_sched.model.status import RunStatus
from broker_sched.protocol.events import Event
from broker_sched.protocol.message import Message
from broker_sched.protocol.requests import GetRun
from broker_sched.server.health import CLOCK, TRACKER, Health
from broker_sched.settings import LARGEST_SIZE, Settings
from broker_sched.store.database import Database, until_available
from broker_sched.store.queries import jobs, outbox, run_status, stats
from broker_sched.store.sql import Connection

log = logging.getLogger("broker_sched.server")

P = ParamSpec("P")
T = TypeVar("T")

_BYTES_PER_STEP = 500
"""A guess at the memory that a step's status takes while it waits for a slow plugin."""


class _EndedJob(NamedTuple):
    event: Event
    meta: dict[str, Any] | None
    size: int


class _Committed(NamedTuple):
    result: Any
    work: UnitOfWork
    lease: str | None
    """The relay's lease on the messages of `work`, unless they wait in the outbox."""
    # What plugins are to be told. It is read inside the transaction, while it is still true.
    ended_jobs: list[_EndedJob]
    ended_runs: list[RunStatus]


class Transactions:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        observers: Observers,
        health: Health,
        *,
        lease_for: Callable[[list[Message]], str | None],
        on_commit: Callable[[UnitOfWork, str | None], None],
    ) -> None:
        """`lease_for` leases the messages of a unit of work. `on_commit` gets both afterwards."""
        self.health = health
        self.latest_time = time.time()
        """The latest time that a unit of work has taken for the present."""
        self._database = database
        self._names = Names(settings.namespace)
        self._max_job_size = settings.max_job_size
        self._lease_for = lease_for
        self._observers = observers
        self._on_commit = on_commit

    async def run(
        self, decide: Callable[Concatenate[UnitOfWork, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls an engine function with a new unit of work, and returns after the commit."""
        return await self._run(decide, lambda work: decide(work, *args, **kwargs), is_urgent=False)

    async def run_until_done(
        self,
        service: str,
        decide: Callable[Concatenate[UnitOfWork, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Like `run`, for a service: it outlasts an outage, and shows in the server's health.

        The tracker has its own way with other errors. For the rest, the transaction is repeated.
        """
        problem = None

        async def attempt() -> T:
            return await self._run(
                decide, lambda work: decide(work, *args, **kwargs), is_urgent=service == CLOCK
            )

        with self.health.working(service, lambda: problem or self._database.explain_delay()):
            while True:
                try:
                    return await until_available(attempt)
                except Exception as error:
                    if service == TRACKER:
                        raise
                    log.exception("the %s failed; trying again", service)
                    problem = f"{type(error).__name__}: {str(error)[:200]}"
                await asyncio.sleep(1)

    async def _run(
        self, function: Callable[..., T], decide: Callable[[UnitOfWork], T], *, is_urgent: bool
    ) -> T:
        writing = self._database.start_write(
            lambda connection: self._transact(connection, decide),
            is_exclusive=not is_concurrent(function),
            is_urgent=is_urgent,
        )
        # The database's thread cannot be cancelled, so what it commits is acted on in any case.
        writing.add_done_callback(self._after_commit)
        result: T = (await asyncio.shield(writing)).result
        return result

    def _transact(self, connection: Connection, decide: Callable[[UnitOfWork], Any]) -> _Committed:
        work = UnitOfWork(connection, self._names, self._max_job_size, self._observers)
        self.latest_time = max(self.latest_time, work.now)
        result = decide(work)
        follow_up.finish(work)
        lease = self._lease_for(work.messages)
        outbox.add(connection, work.messages, lease)
        ended_jobs, ended_runs = self._observed_jobs(work), self._observed_runs(work)
        # Last, since all servers add to the same rows, and wait for each other from here on.
        stats.add(connection, work.ended_by_workers + work.ended_by_server, work.now)
        return _Committed(result, work, lease, ended_jobs, ended_runs)

    def _after_commit(self, writing: asyncio.Future[_Committed]) -> None:
        if writing.cancelled() or writing.exception() is not None:
            return
        committed = writing.result()
        self._on_commit(committed.work, committed.lease)
        for job in committed.ended_jobs:
            self._observers.ended(job.event, job.meta, job.size)
        for status in committed.ended_runs:
            size = _BYTES_PER_STEP * len(status.steps)
            self._observers.tell_later("on_run_finished", status, size)
        for run in committed.work.ended_runs:
            self._observers.tell("after_run", runs.as_hook_subject(run))

    def _observed_jobs(self, work: UnitOfWork) -> list[_EndedJob]:
        found = []
        for event in work.ended_by_server:
            if event.state in self._observers.states:
                body, meta = jobs.unmasked_body(work.connection, event.id), None
                with contextlib.suppress(InvalidJob):
                    meta = read_job(body, LARGEST_SIZE).meta
                found.append(_EndedJob(event, meta, size=len(body) if meta else 0))
        return found

    def _observed_runs(self, work: UnitOfWork) -> list[RunStatus]:
        if not self._observers.watch("on_run_finished"):
            return []
        return [run_status.status(work.connection, GetRun(run.id)) for run in work.ended_runs]
