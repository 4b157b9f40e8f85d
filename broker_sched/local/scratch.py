"""Namespaces that leave nothing behind on a broker."""

import asyncio
import secrets
from collections.abc import Iterable

from broker_sched.amqp import ladder, topology
from broker_sched.amqp.connection import Connection
from broker_sched.amqp.topology import Exchange, Names, Queue


def new_namespace(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(4)}"


def remove_namespace(url: str, namespace: str, queues: Iterable[str]) -> None:
    """Deletes its queues with all their messages."""

    async def remove() -> None:
        connection, names = await Connection.open(url, "clean-up"), Names(namespace)
        try:
            channel = await connection.channel()
            core = topology.core(names, queues, connection.version)
            for item in ladder.levels(names) + topology.fleet(names) + core:
                if isinstance(item, Queue):
                    await channel.call(channel.pika.queue_delete, item.name)
                elif isinstance(item, Exchange):
                    await channel.call(channel.pika.exchange_delete, item.name)
        finally:
            await connection.close()

    asyncio.run(remove())
