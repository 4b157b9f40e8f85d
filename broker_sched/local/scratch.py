"""Temporary namespaces, for demos, tests and benchmarks."""

import asyncio
import contextlib
import secrets
from collections.abc import Iterable

from broker_sched.amqp import ladder
from broker_sched.amqp.connection import Connection
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.topology import Exchange, Names, Queue
from broker_sched.model.urls import read_urls
from broker_sched.settings import Settings


def new_namespace(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(4)}"


def remove_namespace(url: str, namespace: str, queues: Iterable[str]) -> None:
    """Deletes a namespace's exchanges and queues, with all their messages."""

    async def remove() -> None:
        connection = await Connection.open(read_urls(url)[0], "clean-up")
        try:
            channel = await connection.channel()
            settings = Settings.model_construct(namespace=namespace)
            declared = connection.needed_topology(settings, queues)
            declared += ladder.high_lane(Names(namespace))
            for item in reversed(declared):
                if isinstance(item, Queue):
                    await channel.call(channel.pika.queue_delete, item.name)
                elif isinstance(item, Exchange):
                    await channel.call(channel.pika.exchange_delete, item.name)
            await channel.call(channel.pika.queue_delete, Names(namespace).notices_sink)
            await channel.call(channel.pika.exchange_delete, Names(namespace).marker)
            with contextlib.suppress(ConnectionLost):  # A server may still hold it exclusively.
                await channel.call(channel.pika.queue_delete, Names(namespace).server)
        finally:
            await connection.close()

    asyncio.run(remove())
