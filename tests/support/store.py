"""Turns on a real database, with no server around them."""

import contextlib

from broker_sched.amqp.topology import Names
from broker_sched.engine.follow_up import conclude
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.settings import load_settings
from broker_sched.store import backends, schema


class Bench(contextlib.ExitStack):
    def __init__(self, database_url):
        super().__init__()
        self._backend = backends.choose(load_settings(database_url=database_url))
        self.callback(self._backend.engine.dispose)
        with self._backend.engine.begin() as connection:
            schema.metadata.create_all(connection)
        self.connection = self.enter_context(self._backend.engine.connect())
        self.released = []
        self.now = None

    @contextlib.contextmanager
    def scratch(self):
        self._backend.begin_write(self.connection)
        self.released = []
        try:
            yield
        finally:
            self.connection.rollback()

    def turn(self, work, *args):
        turn = UnitOfWork(self.connection, Names("n"), 2**20)
        turn.now = self.now or turn.now
        result = work(turn, *args)
        conclude(turn)
        self.released += turn.messages
        return result
