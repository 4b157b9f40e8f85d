"""Which of Celery's queues a worker consumes, and how it declares them."""

import copy
import functools
import logging
from typing import Any

from amqp.exceptions import AccessRefused, ChannelError, PreconditionFailed
from celery import Celery
from celery.utils.quorum_queues import detect_quorum_queues
from kombu.common import Broadcast
from kombu.transport import native_delayed_delivery as delays

from broker_sched import ConfigError
from broker_sched.hooks import QueueRegistry
from broker_sched_celery.names import our_name
from broker_sched_celery.reading import Reader

log = logging.getLogger(__name__)

_BROADCAST_SECONDS = 300
"""How long a worker's own queue for broadcasts outlives the worker."""


def our_queue(queue: Any) -> str:
    """The queue of ours to which the jobs of one of Celery's belong."""
    return our_name(queue.alias if isinstance(queue, Broadcast) and queue.alias else queue.name)


def default_queues(celery: Celery) -> list[Any]:
    """Those that `celery worker` consumes if it is given none."""
    return list(celery.amqp.queues.consume_from.values())


def home_queue(celery: Celery) -> str:
    """Our queue for a job that is submitted by a task's name."""
    names = [our_queue(queue) for queue in default_queues(celery)]
    usual = our_name(celery.conf.task_default_queue)
    return usual if usual in names or not names else names[0]


def why_unfit(queue: Any) -> str | None:
    if isinstance(queue, Broadcast):
        return None
    if queue.auto_delete:
        return (
            "it is auto_delete, and would lose its messages whenever a worker renews its consumer"
        )
    return "it is exclusive, so only one connection can use it" if queue.exclusive else None


def has_broker_delays(celery: Celery, queue: Any) -> bool:
    """Whether producers send an eta through Celery's native delayed delivery."""
    exchanges = [queue.exchange, *(binding.exchange for binding in queue.bindings)]
    return (
        not isinstance(queue, Broadcast)
        and any(exchange and exchange.type != "direct" for exchange in exchanges)
        and detect_quorum_queues(celery, "amqp")[0]
    )


def register(celery: Celery, registry: QueueRegistry) -> list[Any]:
    """Adds Celery's queues to a worker, and returns them."""
    chosen = [_find(celery, name) for name in registry.asked] or default_queues(celery)
    queues = list({queue.name: queue for queue in chosen if queue is not None}.values())
    for queue in queues:
        if problem := why_unfit(queue):
            raise ConfigError(f"Celery's queue {queue.name!r} cannot be adopted: {problem}")
        arguments = queue.queue_arguments or {}
        max_priority = queue.max_priority or arguments.get("x-max-priority")
        registry.add_foreign(
            queue.name,
            queue=our_queue(queue),
            read=Reader(celery, queue.name, max_priority).read,
            declare=functools.partial(_declare, celery, queue),
            is_quorum=arguments.get("x-queue-type") == "quorum",
        )
    return queues


def _find(celery: Celery, name: str) -> Any:
    """Makes a missing queue if the app does, as `-Q` would. Else the name is for native tasks."""
    for queue in celery.amqp.queues.values():
        if our_queue(queue) == name:
            return queue
    return celery.amqp.queues[name] if celery.amqp.queues.create_missing else None


def _declare(celery: Celery, queue: Any) -> None:
    if isinstance(
        queue, Broadcast
    ):  # A worker often renews its consumer, which must not delete it.
        queue = copy.copy(queue)
        queue.auto_delete, queue.expires = False, _BROADCAST_SECONDS
    with celery.connection_for_read() as connection:
        connection.connect()
        try:
            queue(connection.default_channel).declare()
        except (AccessRefused, PreconditionFailed) as error:
            raise ConfigError(
                f"the broker refuses Celery's queue {queue.name!r}: {error}"
            ) from None
        if has_broker_delays(celery, queue):
            _declare_delays(celery, connection, queue)


def _declare_delays(celery: Celery, connection: Any, queue: Any) -> None:
    """Producers count on a worker for this. Without it, the broker drops their delayed messages."""
    queue_type = celery.conf.broker_native_delayed_delivery_queue_type
    try:
        delays.declare_native_delayed_delivery_exchanges_and_queues(connection, queue_type)
        delays.bind_queue_to_native_delayed_delivery_exchange(connection, queue)
    except ChannelError as error:  # Celery's worker goes on too.
        log.warning("the broker refuses Celery's delayed delivery to %r: %s", queue.name, error)
