"""Tells a broker that was wiped from one whose queues were purged.

A server leaves an exchange in the broker that nothing else declares or uses. A purge leaves it
there, and a wipe does not.
"""

import logging
import time

from broker_sched.amqp import errors
from broker_sched.amqp.connection import Connection
from broker_sched.amqp.errors import ConnectionLost
from broker_sched.amqp.topology import Exchange, Names
from broker_sched.store import sql
from broker_sched.store.database import Database, until_available
from broker_sched.store.queries import facts

log = logging.getLogger("broker_sched.server")

_HAS_MARKED, _WIPED_AT = "has marked the broker", "broker wiped at"


async def check(connection: Connection, names: Names, database: Database) -> None:
    """Notes in the store if the marker is gone, and only then makes it anew."""
    has_marked = await until_available(lambda: database.read(facts.get, _HAS_MARKED))
    channel = await connection.channel()
    try:
        await channel.call(channel.pika.exchange_declare, names.marker, passive=True)
        channel.pika.close()
    except ConnectionLost as lost:
        if lost.code != errors.NOT_FOUND:
            raise
        if has_marked:
            log.warning("the broker has been wiped, so the jobs that it held will be sent again")
            now = str(time.time())
            await until_available(lambda: database.write(facts.save, _WIPED_AT, now))
        await connection.declare_all([Exchange(names.marker, "fanout")])
    if not has_marked:
        await until_available(lambda: database.write(facts.save, _HAS_MARKED, "yes"))


def wiped_at(connection: sql.Connection) -> float:
    """When a server last found the broker wiped, or zero."""
    return float(facts.get(connection, _WIPED_AT) or 0)
