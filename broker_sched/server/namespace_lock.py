"""Keeps servers with different databases out of one namespace: each would get half the records."""

import asyncio
from typing import Any

from broker_sched.amqp import errors
from broker_sched.amqp.connection import Connection
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.topology import Names
from broker_sched.model.errors import ConfigError

_TRIES = 5


class AnotherServer(ConfigError):
    """A server with another database is running in this namespace."""


async def lock_namespace(
    connection: Connection, names: Names, queue_type: str, shared_store: int | None
) -> None:
    """Holds the lock for as long as the connection lasts, or raises `AnotherServer`.

    The lock is a queue. It is exclusive for SQLite, and shared by the servers of one PostgreSQL
    database, whose number is `shared_store`.
    """
    options: dict[str, Any] = {"exclusive": True, "arguments": {"x-queue-type": "classic"}}
    if shared_store is not None:
        # The broker compares only arguments that it knows, so the store's number poses as one.
        arguments = {"x-queue-type": queue_type, "x-max-length": shared_store}
        options = {"durable": True, "arguments": arguments}
    for _ in range(_TRIES):  # The broker takes a moment to notice a killed server.
        channel = await connection.channel()
        try:
            await channel.call(channel.pika.queue_declare, names.server, **options)
            await channel.call(
                channel.pika.basic_consume, names.server, lambda *_: None, auto_ack=True
            )
            return
        except ConnectionLost as lost:
            is_taken = lost.code in (errors.RESOURCE_LOCKED, errors.PRECONDITION_FAILED)
            if errors.is_queue_limit(lost) or not is_taken:
                raise errors.declaration_refused(lost) from None
        if not await _remove_if_unused(connection, names.server):
            await asyncio.sleep(0.1)
    raise AnotherServer(
        f"another server is running in namespace {names.namespace!r}. Several must share one "
        "PostgreSQL database; otherwise stop it first. If its machine died, wait 30 s"
    )


async def _remove_if_unused(connection: Connection, queue: str) -> bool:
    """Deletes a lock that nobody holds. A quorum queue has no conditional delete, so look first."""
    channel = await connection.channel()
    try:
        if (await channel.call(channel.pika.queue_declare, queue, passive=True)).consumer_count:
            return False
        await channel.call(channel.pika.queue_delete, queue)
    except ConnectionLost:
        return False
    return True
