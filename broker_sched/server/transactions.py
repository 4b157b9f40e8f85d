"""Runs the engine's decisions in transactions, and acts on each one once it is committed."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from broker_sched.amqp.topology import Names
from broker_sched.engine import follow_up
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import runs
from broker_sched.hooks.observers import Observers
from broker_sched.model.errors import InvalidJob
from broker_sched.model.job import read_job
from broker_sched.model.status import RunStatus
from broker_sched.protocol.events import Event
from broker_sched.protocol.message import Message
from broker_sched.protocol.requests import GetRun
from broker_sched.settings import LARGEST_SIZE, Settings
from broker_sched.store.database import Database
from broker_sched.store.queries import jobs, outbox, run_status, stats
from broker_sched.store.sql import Connection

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
        *,
        lease_for: Callable[[list[Message]], str | None],
        on_commit: Callable[[UnitOfWork, str | None], None],
    ) -> None:
        """`lease_for` leases the messages of a unit of work. `on_commit` gets both afterwards."""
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
        writing = asyncio.ensure_future(
            self._database.write(self._transact, lambda work: decide(work, *args, **kwargs))
        )
        # The database's thread cannot be cancelled, so what it commits is acted on in any case.
        writing.add_done_callback(self._after_commit)
        result: T = (await asyncio.shield(writing)).result
        return result

    def _transact(self, connection: Connection, decide: Callable[[UnitOfWork], Any]) -> _Committed:
        work = UnitOfWork(connection, self._names, self._max_job_size, self._observers)
        result = decide(work)
        follow_up.finish(work)
        stats.add(connection, work.ended_by_workers + work.ended_by_server, work.now)
        lease = self._lease_for(work.messages)
        outbox.add(connection, work.messages, lease)
        return _Committed(result, work, lease, self._observed_jobs(work), self._observed_runs(work))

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
