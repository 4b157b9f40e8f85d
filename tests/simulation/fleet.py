"""The messages that are on their way, and workers that take them in any order."""

import msgspec
import pika

from broker_sched import Limit, Retry
from broker_sched.amqp.acks import Acks
from broker_sched.amqp.forwarding import pack_properties, unpack_properties
from broker_sched.model import codec
from broker_sched.model.outcome import CANCELLED, Outcome, failure
from broker_sched.model.states import Reason
from broker_sched.protocol.events import pack_events
from broker_sched.protocol.message import persistent
from broker_sched.server.batch_consumer import Arrival
from broker_sched.tasks.definition import TaskDefinition
from broker_sched.worker import decide
from broker_sched.worker.delivery import Delivery
from broker_sched.worker.settle import Settler
from tests.simulation.servers import NAMES

ONE, TWO, RATE = Limit("one", concurrency=1), Limit("two", concurrency=2), Limit("r", rate="2/5s")
LIMITS = {"plain": [], "one": [ONE], "two": [TWO], "both": [TWO, ONE], "rated": [RATE, TWO]}
PERMITS = {"concurrency one": 1, "concurrency two": 2, "rate r": 2}
TASKS = {
    name: TaskDefinition(
        name=name,
        function=lambda *_: None,
        queue="default",
        priority=4,
        retry=Retry(max_retries=1),
        timeout=None,
        executor=None,
        executor_options={},
        limits=limits,
    )
    for name, limits in LIMITS.items()
}
_SUCCESS = Outcome(msgspec.Raw(b"[1,2,3]"))


class Fleet:
    def __init__(self, chance, observers):
        self.queue = []
        self.running = []
        self.for_tracker = []
        self.final = set()
        """The id and generation of each job that a worker has ended for good."""
        self.now = 0
        self._chance = chance
        self._cancels = {}
        self._settler = Settler(
            batches=self, names=NAMES, observers=observers, unknown_task_timeout=1
        )

    def publish(self, message):
        if message.exchange in (NAMES.jobs, NAMES.admit, NAMES.events, NAMES.dead):
            arrival = Arrival(
                0,
                message.exchange,
                _text(message.routing_key),
                _properties(message),
                message.body,
                self.now,
            )
            self.for_tracker.append(arrival)
        if message.exchange in (NAMES.jobs, NAMES.route) or message.exchange.startswith("n.retry"):
            self.queue.append(message)
        if message.exchange == NAMES.notices:
            for notice in codec.decode(message.body)["notices"]:
                key = notice["kind"], notice["name"]
                self._cancels[key] = max(notice.get("version", 1), self._cancels.get(key, 0))

    def take(self):
        """A worker gets some job. Returns its delivery if the job starts."""
        message = self.queue.pop(self._chance.randrange(len(self.queue)))
        method = pika.spec.Basic.Deliver(consumer_tag="c", delivery_tag=1)
        delivery = Delivery(Acks(None), method, "default", _properties(message), message.body)
        delivery.picked_at = self.now
        assert delivery.read(2**20) is None
        delivery.task = TASKS[delivery.job.task]
        delivery.is_cancelled = self._is_cancelled(delivery)
        match decide.on_arrival(delivery, None, self.now):
            case decide.PassToServer(permits):
                self._settler.pass_to_server(delivery, permits)
            case decide.Refuse(outcome):
                self._settler.settle(delivery, outcome, self.now)
            case None:
                delivery.started_at = self.now
                self.running.append(delivery)
                if self._chance.random() < 0.5:
                    self.add(delivery, delivery.running_event(), [])
                return delivery
        return None

    def finish(self):
        """Some running job succeeds, fails, stops for its cancel, or is handed back."""
        delivery = self.running.pop(self._chance.randrange(len(self.running)))
        luck = self._chance.random()
        delivery.is_cancelled = self._is_cancelled(delivery)
        if luck < 0.1:
            self._settler.hand_back(delivery)
        elif delivery.is_cancelled and luck < 0.6:
            self._settler.settle(delivery, CANCELLED, self.now)
        elif luck < 0.35:
            later = self._chance.choice([1, 60])
            failed = failure(Reason.EXCEPTION, "it failed")
            outcome = Outcome(reason=failed.reason, error=failed.error, retry_after=later)
            self._settler.settle(delivery, outcome, self.now)
        else:
            self._settler.settle(delivery, _SUCCESS, self.now)

    def add(self, delivery, event, messages):
        """What the settler calls in place of a worker's batches."""
        if event is not None:
            self.publish(persistent(NAMES.events, "", pack_events("w", [codec.encode(event)])))
            if event.state.is_final:
                self.final.add((event.id, event.generation))
        for message in messages:
            self.publish(message)

    def _is_cancelled(self, delivery):
        headers = delivery.job_headers
        keys = ("job", delivery.id), ("run", headers.run)
        return any(self._cancels.get(key, 0) >= headers.generation for key in keys)


def _properties(message):
    return unpack_properties(pack_properties(message.properties))


def _text(key):
    return key.decode() if isinstance(key, bytes) else key
