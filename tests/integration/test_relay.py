"""The relay lets timed and sliced work go on while other work keeps the outbox busy."""

import asyncio

from broker_sched.amqp.publisher import Publisher
from broker_sched.protocol.message import persistent
from broker_sched.server.health import Health
from broker_sched.server.services.relay import Relay
from broker_sched.settings import load_settings
from broker_sched.store.database import Database
from broker_sched.store.queries import outbox


def test_the_relay_catches_up_though_the_outbox_is_never_empty(lab):
    settings, inbox = load_settings(**lab.settings), lab.inbox()
    messages = [persistent("", inbox, b"{}")]
    marked = lab.inbox()
    notices = [persistent("", marked, b"{}")]

    async def declare_nothing(*_):
        pass

    async def main():
        database = Database(settings)
        await database.open()
        publisher = Publisher(settings, "test", declare_nothing)
        relay = Relay(database, publisher, Health())
        write = database.write

        async def write_amid_traffic(query, *args, **options):
            result = await write(query, *args, **options)
            await write(outbox.add, messages, None)
            relay.committed(messages, None)
            return result

        database.write = write_amid_traffic
        running = asyncio.create_task(relay.run())
        try:
            async with asyncio.timeout(30):
                await asyncio.gather(relay.has_caught_up.wait(), relay.has_room.wait())
                await write(outbox.add, notices, None)
                relay.committed(notices, None)
                await relay.until_relayed()  # A pause waits for this.
            assert lab.depth(marked) == 1
            assert await asyncio.to_thread(lab.receive, inbox)
        finally:
            running.cancel()
            await asyncio.wait([running])
            await publisher.reconnector.close()
            await database.close()

    asyncio.run(main())
