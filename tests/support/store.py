"""The engine on a real database, with no server or broker around it."""

import contextlib

from broker_sched.amqp.topology import Names
from broker_sched.engine import follow_up
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.hooks.loading import Plugins
from broker_sched.hooks.observers import Observers
from broker_sched.settings import load_settings
from broker_sched.store import backends, schema


class Store(contextlib.ExitStack):
    def __init__(self, database_url, plugins=()):
        super().__init__()
        settings = load_settings(database_url=database_url)
        self._backend = backends.choose(settings)
        self.callback(self._backend.engine.dispose)
        with self._backend.engine.begin() as connection:
            schema.metadata.create_all(connection)
        self.connection = self.enter_context(self._backend.engine.connect())
        self._observers = Observers(Plugins(settings, plugins).checked())
        self.released = []
        """The messages that would have gone into the outbox."""
        self.now = None
        """Set it to fix the engine's clock."""
        self.last_work = None

    @contextlib.contextmanager
    def scratch(self):
        """A transaction that is rolled back, so that one database serves many examples."""
        self._backend.begin_write(self.connection)
        self.released = []
        try:
            yield
        finally:
            self.connection.rollback()

    def run(self, decide, *args, **kwargs):
        """Calls an engine function in a unit of work of its own, as a server does."""
        work = self.last_work = UnitOfWork(self.connection, Names("n"), 2**20, self._observers)
        work.now = self.now or work.now
        result = decide(work, *args, **kwargs)
        follow_up.finish(work)
        self.released += work.messages
        return result
