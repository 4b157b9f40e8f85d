"""The operations `aside.*`.

A message that the tracker cannot record is kept twice: in the store with its cause, and in the
queue `aside`, where release 0.1 and the broker itself put such messages too.
"""

import time
from collections.abc import Collection

import pika

from broker_sched.amqp.errors import ConnectionLost
from broker_sched.engine import aside
from broker_sched.engine.record import Record, record
from broker_sched.engine.unit_of_work import UnitOfWork
from broker_sched.protocol.message import Message
from broker_sched.protocol.requests import AsidePage, ChangeAside, Changed, ListAside
from broker_sched.server.batch_consumer import Arrival
from broker_sched.server.operations.context import Context
from broker_sched.server.services import tracker_records
from broker_sched.store.database import StoreUnavailable
from broker_sched.store.queries import set_aside
from broker_sched.store.queries.set_aside import RECEIVED

_UNKNOWN_CAUSE = "it was found in the queue of such messages; the server's log has the cause"


async def list_(context: Context, params: ListAside) -> AsidePage:
    await context.try_to_catch_up()
    received, _ = await context.database.read(set_aside.counts)
    if (await context.depths([context.names.aside])).get(context.names.aside, 0) > received:
        await _sweep_queue(context, ())
    return await context.database.read(set_aside.page, params)


async def retry(context: Context, params: ChangeAside) -> Changed:
    done = []
    for its_id in await _chosen(context, params):
        if its_id.startswith(f"{RECEIVED} "):
            succeeded = await _record_again(context, its_id)
        else:
            succeeded = await context.transactions.run(aside.retry, its_id)
        if succeeded:
            done.append(its_id)
    return await _finish(context, "tried again", done)


async def discard(context: Context, params: ChangeAside) -> Changed:
    ids = await _chosen(context, params)
    done = [its_id for its_id in ids if await context.transactions.run(aside.discard, its_id)]
    return await _finish(context, "discarded", done)


async def _chosen(context: Context, params: ChangeAside) -> Collection[str]:
    await _sweep_queue(context, ())
    if params.ids is None:
        return await context.database.read(set_aside.all_ids)
    return await context.database.read(set_aside.existing, params.ids)


async def _finish(context: Context, verb: str, done: list[str]) -> Changed:
    await _sweep_queue(context, set(done))
    await context.audit("entries that were set aside %s: %d: %s", verb, len(done), done[:50])
    return Changed(len(done))


async def _record_again(context: Context, its_id: str) -> bool:
    """If the message fails again, its entry gets the new cause."""
    if (row := await context.database.read(set_aside.get, its_id)) is None:
        return False
    message = set_aside.message_of(row)
    names = context.names
    is_dead_letter = _was_in(message, names.dead)
    parse = (
        tracker_records.from_dead_letter if is_dead_letter else tracker_records.from_copy_or_events
    )
    try:
        await context.transactions.run(_record, its_id, parse(_as_arrival(message), names))
    except StoreUnavailable:
        raise
    except Exception as error:
        cause = tracker_records.describe(error)
        await context.database.write(set_aside.add_message, RECEIVED, message, cause)
        return False
    return True


def _record(work: UnitOfWork, its_id: str, records: list[Record]) -> None:
    record(work, records)
    set_aside.remove(work.connection, its_id)


async def _sweep_queue(context: Context, dealt_with: Collection[str]) -> None:
    """Takes from the queue what is dealt with, and stores what the store does not know yet."""
    if context.broker is None:
        raise ConnectionLost("the server is not connected")
    async with context.broker.browsing(context.names.aside) as messages:
        async for message, remove in messages:
            its_id = set_aside.message_id(RECEIVED, message)
            if its_id in dealt_with:
                remove()
            elif not await context.database.read(set_aside.existing, [its_id]):
                original = _before_rejection(message)
                await context.database.write(
                    set_aside.add_message, RECEIVED, original, _UNKNOWN_CAUSE
                )


def _before_rejection(message: Message) -> Message:
    """The message as the tracker got it. The broker has noted that in its header `x-death`."""
    headers = dict(message.properties.get("headers") or {})
    match headers.get("x-death"):
        case [{"exchange": str(exchange), "routing-keys": [key, *_], "queue": queue}, *earlier]:
            headers[tracker_records.SOURCE_QUEUE] = queue
            headers["x-death"] = earlier
            if not earlier:
                del headers["x-death"]
            return Message(exchange, key, message.body, message.properties | {"headers": headers})
    return message


def _was_in(message: Message, queue: str) -> bool:
    return (message.properties.get("headers") or {}).get(tracker_records.SOURCE_QUEUE) == queue


def _as_arrival(message: Message) -> Arrival:
    properties = pika.BasicProperties(**message.properties)
    return Arrival(0, message.exchange, message.routing_key, properties, message.body, time.time())
