"""The queues in the broker from which a worker takes jobs: ours, and those that plugins add."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.topology import Names
from broker_sched.hooks.loading import Plugins, blame
from broker_sched.hooks.queues import ForeignQueue, QueueRegistry
from broker_sched.model.errors import BrokerSchedError
from broker_sched.model.masking import mask_text

_QUEUES_PER_CHANNEL = 10
"""Amazon MQ allows no more consumers on a channel."""


class Source(NamedTuple):
    queue: str
    """The queue of its jobs, as tasks name it."""
    broker_name: str
    is_quorum: bool
    foreign: ForeignQueue | None = None


def ask_plugins(plugins: Plugins, asked: Sequence[str], *, is_test: bool) -> QueueRegistry:
    registry = QueueRegistry(asked, is_test)
    for plugin, register_queues in plugins.implementations("register_queues"):
        with blame(plugin, "register_queues"):
            register_queues(registry)
    return registry


def sources_of(
    queues: Sequence[str], foreign: Sequence[ForeignQueue], names: Names, *, is_quorum: bool
) -> list[Source]:
    ours = [Source(queue, names.queue(queue), is_quorum) for queue in queues]
    return ours + [Source(each.queue, each.name, each.is_quorum, each) for each in foreign]


def by_channel(sources: Sequence[Source]) -> list[list[Source]]:
    """Groups the sources that can share a channel. Quorum queues need precautions on theirs."""
    kinds = [[each for each in sources if each.is_quorum is kind] for kind in (False, True)]
    return [
        kind[start : start + _QUEUES_PER_CHANNEL]
        for kind in kinds
        for start in range(0, len(kind), _QUEUES_PER_CHANNEL)
    ]


async def declare_foreign(sources: Sequence[Source]) -> None:
    """Has the plugins declare their queues. A failure counts as a lost connection.

    Only one of our own errors, such as a `ConfigError`, stops the worker.
    """
    for source in sources:
        if source.foreign is not None:
            try:
                await asyncio.to_thread(source.foreign.declare)
            except BrokerSchedError:
                raise
            except Exception as error:
                cause = mask_text(f"{type(error).__name__}: {error}")
                raise ConnectionLost(f"queue {source.broker_name!r}: {cause}") from None
