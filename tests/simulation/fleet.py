"""The messages that are on their way, and workers that take them in any order."""

from types import SimpleNamespace

import msgspec
import pika

from broker_sched import Limit, Retry
from broker_sched.amqp.acks import Acks
from broker_sched.amqp.forwarding import pack_properties, unpack_properties
from broker_sched.amqp.high_lane import HighLane
from broker_sched.model import codec
from broker_sched.model.outcome import CANCELLED, Outcome, failure
from broker_sched.model.states import Reason
from broker_sched.protocol.events import pack_events
from broker_sched.protocol.fleet import Heartbeat
from broker_sched.protocol.message import Message, persistent
from broker_sched.protocol.notices import CANCEL_STRETCH, STOP_STRETCH, STRETCH
from broker_sched.server.batch_consumer import Arrival
from broker_sched.tasks.definition import TaskDefinition
from broker_sched.worker import decide
from broker_sched.worker.delivery import Delivery
from broker_sched.worker.settle import Settler
from tests.simulation.servers import NAMES

ONE, TWO, RATE = Limit("one", concurrency=1), Limit("two", concurrency=2), Limit("r", rate="2/5s")
LIMITS = {
    "plain": [],
    "one": [ONE],
    "two": [TWO],
    "both": [TWO, ONE],
    "rated": [RATE, TWO],
    "fair": [TWO],
    "durable": [],
    "durable.limited": [RATE, ONE],
}
PERMITS = {"concurrency one": 1, "concurrency two": 2, "rate r": 2}
TASKS = {
    name: TaskDefinition(
        name=name,
        function=lambda first=None, *_: None,
        queue="default",
        priority=4,
        retry=Retry(max_retries=1),
        timeout=None,
        executor=None,
        executor_options={},
        limits=limits,
        fair_by="meta.tenant" if name == "fair" else None,
        is_durable=name.startswith("durable"),
    )
    for name, limits in LIMITS.items()
}
_SUCCESS = Outcome(msgspec.Raw(b"[1,2,3]"))


class _Redelivery(Message):
    pass


class Fleet:
    def __init__(self, chance, observers):
        self.queue = []
        self.running = []
        self.for_tracker = []
        self.final = set()
        """The id and generation of each job that a worker has ended for good."""
        self.now = 0
        self.inboxes = {"@a", "@b"}
        """One for each worker that is still there."""
        self._chance = chance
        self._cancels = {}
        self._settler = Settler(
            batches=self,
            names=NAMES,
            observers=observers,
            unknown_task_timeout=1,
            high_lane=HighLane(NAMES),
            on_early_retry=lambda: None,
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
        is_job = message.exchange in (NAMES.jobs, NAMES.route) or "n.retry" in message.exchange
        if is_job and _text(message.routing_key) in ("default", *self.inboxes):
            self.queue.append(message)
        if message.exchange == NAMES.notices:
            for notice in codec.decode(message.body)["notices"]:
                key = notice["kind"], notice["name"]
                self._cancels[key] = max(notice.get("version", 1), self._cancels.get(key, 0))

    def heartbeats(self):
        return [self._heartbeat(inbox) for inbox in sorted(self.inboxes)]

    def lose_worker(self):
        """One of two workers dies, and its shards with it."""
        self.inboxes.discard("@b")
        self.queue[:] = [each for each in self.queue if _text(each.routing_key) != "@b"]
        self.running[:] = [each for each in self.running if each.queue != "@b"]

    def take(self):
        """A worker gets some job. Returns its delivery if the job starts."""
        message = self.queue.pop(self._chance.randrange(len(self.queue)))
        is_redelivered = isinstance(message, _Redelivery)
        method = pika.spec.Basic.Deliver("c", 1, is_redelivered)
        queue = _text(message.routing_key)
        delivery = Delivery(Acks(None), method, queue, _properties(message), message.body)
        delivery.picked_at = self.now
        assert delivery.read(2**20) is None
        delivery.task = TASKS[delivery.job.task]
        if delivery.task.is_durable:
            delivery.begin_stretch()
            delivery.runner = SimpleNamespace(cancel=lambda _: None)
        self.apply_notices(delivery)
        match decide.on_arrival(delivery, None, self.now):
            case decide.PassToServer(permits, fair_key):
                self._settler.pass_to_server(delivery, permits, fair_key)
            case decide.Refuse(outcome):
                self._settler.settle(delivery, outcome, self.now)
            case decide.WaitLonger(seconds):  # This fleet has no ladder, so the wait passes here.
                self.now += seconds
                self.queue.append(message)
            case None if is_redelivered:
                self._settler.hand_back(delivery, is_suspect=True)
            case None:
                delivery.started_at = self.now
                self.running.append(delivery)
                if self._chance.random() < 0.5 and delivery.may_show_as_running:
                    self.add(delivery, delivery.running_event(), [])
                return delivery
            case decision:
                raise NotImplementedError(decision)
        return None

    def settle(self, delivery, outcome):
        self.running.remove(delivery)
        self._settler.settle(delivery, outcome, self.now)

    def redeliver(self, delivery):
        """The broker takes a job back from a worker that has not acknowledged it."""
        properties = dict(vars(delivery.properties))
        self.publish(_Redelivery(NAMES.route, delivery.queue, delivery.body, properties))

    def lose_unstored(self, delivery):
        """The broker dies before it has stored a running job, so its publisher sends it again."""
        self.running.remove(delivery)
        properties = dict(vars(delivery.properties))
        self.publish(Message(NAMES.route, delivery.queue, delivery.body, properties))

    def finish(self, delivery):
        """A running job succeeds, fails, stops for its cancel, or is handed back."""
        self.running.remove(delivery)
        luck = self._chance.random() * (1 if delivery.stretch is None else 0.35)
        self.apply_notices(delivery)
        if luck < 0.1:
            self._settler.hand_back(delivery)
        elif delivery.is_cancelled and luck < 0.6:
            self._settler.settle(delivery, CANCELLED, self.now)
        elif luck < 0.35:
            later = self._chance.choice([1, 60])
            failed = failure(Reason.EXCEPTION, "it failed")
            is_shared = luck < 0.15 and not delivery.job_headers.unbatched  # Its batch has failed.
            outcome = Outcome(
                reason=failed.reason,
                error=failed.error,
                retry_after=later,
                spends_retry=not is_shared,
                is_shared=is_shared,
            )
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

    def _heartbeat(self, inbox):
        is_idle = not (self.queue or self.running or self.for_tracker)
        return Heartbeat(
            name=inbox[1:],
            state="live",
            host="h",
            version="1",
            queues=["default"],
            tasks=list(TASKS),
            slots=1,
            busy=0,
            running=[],
            started_at=1,
            sent_at=self.now,
            inbox=inbox,
            shards=[] if is_idle else None,
        )

    def apply_notices(self, delivery):
        if (stretch := delivery.stretch) is None:
            delivery.is_cancelled = self._is_cancelled(delivery)
            return
        notice = self._cancels.get((STRETCH, stretch.id))
        stretch.is_cancelled |= notice == CANCEL_STRETCH or self._is_cancelled(delivery)
        stretch.is_lost |= notice == STOP_STRETCH

    def _is_cancelled(self, delivery):
        headers = delivery.job_headers
        keys = ("job", delivery.id), ("run", headers.run)
        return any(self._cancels.get(key, 0) >= headers.generation for key in keys)


def _properties(message):
    return unpack_properties(pack_properties(message.properties))


def _text(key):
    return key.decode() if isinstance(key, bytes) else key
