"""The engine on a real database, with no server or broker around it."""

import contextlib
import json
import math

import msgspec

from broker_sched import State
from broker_sched.amqp.topology import Names
from broker_sched.engine import follow_up, timers, workers
from broker_sched.engine.budget import Budget
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.engine.workflows import preparing, runs
from broker_sched.hooks.loading import Plugins
from broker_sched.hooks.observers import Observers
from broker_sched.model.job import Job
from broker_sched.model.workflow import WorkflowData
from broker_sched.protocol.events import Event
from broker_sched.protocol.fleet import Heartbeat
from broker_sched.protocol.headers import read_job_headers
from broker_sched.settings import load_settings
from broker_sched.store import backends, schema
from broker_sched.store.rows import PendingJob, Report

START = 1_800_000_000.0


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
        self.budget = {}
        """Arguments for each unit of work's `Budget`, which here has no deadline."""

    @contextlib.contextmanager
    def scratch(self):
        """A transaction that is rolled back, so that one database serves many examples."""
        if not self.connection.in_transaction():
            self.connection.begin()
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
        work.budget = Budget(seconds=math.inf, **self.budget)
        result = decide(work, *args, **kwargs)
        follow_up.finish(work)
        self.released += work.messages
        return result

    def continue_all(self):
        """Does what units of work have left, as a server's continuer does."""
        while self.run(follow_up.resume):
            pass


def taken(store):
    """What was released since the last call, as the events of a worker that starts it."""
    messages, store.released = store.released, []
    found = []
    for message in (m for m in messages if m.exchange == "n.route"):
        headers = read_job_headers(message.properties["headers"])
        job_id = json.loads(message.body)["id"]
        event = Event(
            job_id,
            State.RUNNING,
            message.routing_key.decode(),
            "t",
            headers.generation,
            restarts=headers.restarts,
        )
        found.append(
            msgspec.structs.replace(
                event, picked_at=1, started_at=1, admitted=True, granted=bool(headers.granted)
            )
        )
    return found


def ended(event, state=State.SUCCEEDED):
    fields = {"result": msgspec.Raw(b"[1, 2]")} if state == "succeeded" else {"reason": "exception"}
    return Report("w", msgspec.structs.replace(event, state=state, finished_at=2, **fields))


def at(store, seconds, missed_before=0):
    store.now = START + seconds
    store.run(timers.run_due, missed_before)
    return taken(store)


def start(store, **steps):
    flow = WorkflowData("w", steps, id="r")
    store.run(runs.submit, preparing.plan(flow))
    store.continue_all()
    return taken(store)


def heartbeat(store, name="w", slots=1, **fields):
    """Has the store hear from a worker of the task `t`, and returns what that released."""
    fields = {"state": "live", "queues": ["default"], "tasks": ["t"], "running": []} | fields
    beat = Heartbeat(
        name=name,
        host="h",
        version="1",
        slots=slots,
        busy=0,
        started_at=1,
        sent_at=store.now,
        **fields,
    )
    store.run(workers.record_heartbeats, [(beat, store.now)])
    return taken(store)


def pending(job_id, *permits, **fields):
    """A job as it comes to the server for its time or its permits."""
    job = Job("t", id=job_id, **fields)
    needs = msgspec.json.encode(permits) if permits else None
    return PendingJob.of(
        job, job_id, START, phase=1 << 31, body=msgspec.json.encode(job), needs=needs
    )
