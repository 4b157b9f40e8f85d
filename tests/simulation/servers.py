"""One or two engines on a store, whose transactions really commit."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa

from broker_sched.amqp.topology import Names
from broker_sched.engine import follow_up
from broker_sched.engine.budget import Budget
from broker_sched.engine.unit_of_work import UnitOfWork, is_concurrent
from broker_sched.hooks.loading import Plugins
from broker_sched.hooks.observers import Observers
from broker_sched.settings import load_settings
from broker_sched.store import backends, schema
from broker_sched.store.database import transact

NAMES = Names("n")


class Crash(Exception):
    """The server died before its commit."""


class Servers(contextlib.ExitStack):
    def __init__(self, database_url):
        super().__init__()
        settings = load_settings(database_url=database_url)
        self._backend = backends.choose(settings)
        self.count = 2 if self._backend.is_shared else 1
        self.observers = Observers(Plugins(settings, []))
        self.callback(self._backend.engine.dispose)
        self._threads = self.enter_context(ThreadPoolExecutor(self.count))
        sa.event.listen(self._backend.engine, "connect", self._skip_syncing)
        with self._backend.engine.begin() as connection:
            schema.metadata.create_all(connection)

    def empty(self):
        with self._backend.engine.begin() as connection:
            for table in schema.metadata.tables.values():
                connection.execute(table.delete())

    def read(self, query):
        with self._backend.engine.begin() as connection:
            self._backend.begin_read(connection)
            return query(connection)

    def at_once(self, calls):
        """Makes each call on a server of its own, and returns their results."""
        if len(calls) == 1:
            return [calls[0]()]
        return list(self._threads.map(lambda call: call(), calls))

    def commit(self, decide, args, *, now, budget, crashes=False):
        """Returns the function's result and its unit of work."""

        def run(connection):
            work = UnitOfWork(connection, NAMES, 2**20, self.observers)
            work.now, work.budget = now, Budget(seconds=math.inf, **budget)
            result = decide(work, *args)
            follow_up.finish(work)
            if crashes:
                raise Crash
            return result, work

        return transact(self._backend, run, is_exclusive=not is_concurrent(decide))

    def _skip_syncing(self, connection, _):
        is_postgres = self._backend.is_shared
        connection.execute(
            "SET synchronous_commit = off" if is_postgres else "PRAGMA synchronous = 0"
        )
        connection.commit()
