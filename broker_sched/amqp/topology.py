"""The exchanges, queues and bindings of a namespace, as data for pika or aio-pika to declare."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from broker_sched.amqp.errors import ConnectionLost, queue_with_other_timeout
from broker_sched.model.priority import Priority
from broker_sched.protocol.fleet import HEARTBEAT_SECONDS
from broker_sched.protocol.notices import KEPT_SECONDS

# RabbitMQ closes a channel that holds a delivery longer than this. Its default is 30 minutes.
_CONSUMER_TIMEOUT_MS = 365 * 86_400_000
# Only a quorum queue with these arguments dead-letters without loss.
LOSSLESS_DEAD_LETTERING = {
    "x-dead-letter-strategy": "at-least-once",
    "x-overflow": "reject-publish",
}


@dataclass(frozen=True)
class Exchange:
    name: str
    type: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Queue:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Binding:
    source: str
    destination: str
    routing_key: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    to_exchange: bool = False


Declaration = Exchange | Queue | Binding


class Names:
    """The names of a namespace's exchanges and queues."""

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.jobs = f"{namespace}.jobs"
        self.route = f"{namespace}.route"
        self.events = f"{namespace}.events"
        self.dead = f"{namespace}.dead"
        self.control = f"{namespace}.control"
        self.admit = f"{namespace}.admit"
        self.notices = f"{namespace}.notices"
        self.notices_sink = f"{namespace}.notices.sink"
        self.peers = f"{namespace}.peers"
        self.workers = f"{namespace}.workers"
        self.tracker = f"{namespace}.tracker"
        self.aside = f"{namespace}.aside"
        self.marker = f"{namespace}.marker"
        self.server = f"{namespace}.server"

    def queue(self, name: str) -> str:
        return f"{self.namespace}.queue.{name}"

    def inbox(self, token: str) -> str:
        return f"{self.namespace}.inbox.{token}"

    def retry(self, level: int) -> str:
        return f"{self.namespace}.retry.{level}"


def _base_arguments(queue_type: str) -> dict[str, Any]:
    arguments: dict[str, Any] = {"x-queue-type": queue_type}
    if queue_type == "quorum":
        # The default of 20 would delete the neighbours of a job that crashes workers. Not -1,
        # which 3.13 lacks: arguments must stay the same when the broker is upgraded.
        arguments["x-delivery-limit"] = 10**9
    return arguments


def core(
    names: Names, queues: Iterable[str], queue_type: str, version: tuple[int, ...]
) -> list[Declaration]:
    """Returns what must exist before a job is published.

    The `jobs` exchange comes last, so that no job can be published while its route is incomplete.
    """
    base = _base_arguments(queue_type)
    lossless = base | (LOSSLESS_DEAD_LETTERING if queue_type == "quorum" else {})
    server_input = lossless | {
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": names.aside,
    }
    work = lossless | {"x-dead-letter-exchange": names.dead}
    if queue_type == "classic":
        work["x-max-priority"] = int(Priority.CRITICAL)
    # From 4.3 on, classic queues have no timeout and refuse the argument.
    if queue_type == "quorum" or version < (4, 3):
        work["x-consumer-timeout"] = _CONSUMER_TIMEOUT_MS
    declarations: list[Declaration] = [
        Queue(names.aside, base),
        Queue(names.tracker, server_input),
        Exchange(names.events, "fanout"),
        Binding(names.events, names.tracker),
        Exchange(names.admit, "fanout"),
        Binding(names.admit, names.tracker),
        Queue(names.dead, server_input),
        Exchange(names.dead, "fanout"),
        Binding(names.dead, names.dead),
        Queue(names.control, base),
        Exchange(names.control, "fanout"),
        Binding(names.control, names.control),
        Exchange(names.route, "direct", {"alternate-exchange": names.dead}),
    ]
    for queue in queues:
        declarations += [
            Queue(names.queue(queue), work),
            Binding(names.route, names.queue(queue), queue),
        ]
    return [
        *declarations,
        Exchange(names.jobs, "fanout"),
        Binding(names.jobs, names.route, to_exchange=True),
        Binding(names.jobs, names.tracker),
    ]


def fleet(names: Names, queue_type: str, *, streams: bool = True) -> list[Declaration]:
    """Returns what only workers and servers need, apart from the retry ladder."""
    stream = {
        "x-queue-type": "stream",
        "x-max-age": f"{KEPT_SECONDS}s",
        "x-stream-max-segment-size-bytes": 500_000,  # Age drops only whole segments.
    }
    notices = Queue(names.notices, stream)
    if not streams:  # Each worker binds a queue. While there is none, a notice must go somewhere.
        notices = Queue(names.notices_sink, _base_arguments(queue_type) | {"x-message-ttl": 1000})
    return [
        notices,
        Exchange(names.notices, "fanout"),
        Binding(names.notices, notices.name),
        Exchange(names.peers, "fanout"),
        # Heartbeats have their own queue: behind the tracker's backlog, workers would look lost.
        Queue(
            names.workers, _base_arguments(queue_type) | {"x-message-ttl": HEARTBEAT_SECONDS * 1000}
        ),
        Exchange(names.workers, "fanout"),
        Binding(names.workers, names.workers),
    ]


async def declare(
    declare_all: Callable[[list[Declaration]], Awaitable[None]], declarations: list[Declaration]
) -> None:
    """Calls `declare_all`, and takes a queue as it is if only its consumer timeout differs.

    That is so after an upgrade to RabbitMQ 4.3, or after an import of definitions without it.
    """
    while True:
        try:
            return await declare_all(declarations)
        except ConnectionLost as lost:
            name = queue_with_other_timeout(lost)
            rest = [d for d in declarations if not (isinstance(d, Queue) and d.name == name)]
            if len(rest) == len(declarations):
                raise
            declarations = rest
