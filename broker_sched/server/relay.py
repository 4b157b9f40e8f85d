"""Publishes the outbox."""

import asyncio
from typing import Any

import pika

from broker_sched.amqp.publisher import Publisher
from broker_sched.model.message import Message
from broker_sched.server.patience import patiently
from broker_sched.store import outbox
from broker_sched.store.database import Database
from broker_sched.store.outbox import Outgoing


class Relay:
    def __init__(self, database: Database, publisher: Publisher) -> None:
        self._database = database
        self._publisher = publisher
        self._due = asyncio.Event()

    def wake(self) -> None:
        self._due.set()

    async def run(self) -> None:
        while True:
            self._due.clear()
            if batch := await patiently(lambda: self._database.read(outbox.oldest)):
                await self._send(batch)
            else:
                await self._due.wait()

    async def _send(self, batch: dict[int, Outgoing]) -> None:
        await self._publisher.send([_to_message(outgoing) for outgoing in batch.values()])
        await patiently(lambda: self._database.write(outbox.remove, list(batch)))


def to_outgoing(message: Message) -> Outgoing:
    key = message.routing_key
    return Outgoing(
        *(message.exchange, key.encode() if isinstance(key, str) else key, message.best_effort),
        *(pack_properties(message.properties), message.body),
    )


def pack_properties(properties: dict[str, Any]) -> bytes:
    return b"".join(pika.BasicProperties(**properties).encode())


def unpack_properties(packed: bytes) -> pika.BasicProperties:
    return pika.BasicProperties().decode(packed)


def _to_message(outgoing: Outgoing) -> Message:
    properties = vars(unpack_properties(outgoing.properties))
    return Message(
        outgoing.exchange, outgoing.routing_key, outgoing.body, properties, outgoing.best_effort
    )
