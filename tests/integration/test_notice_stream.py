"""A worker goes on hearing notices after its subscription has silently ended."""

import asyncio

from pika import spec

from broker_sched.amqp.connection import Connection
from broker_sched.amqp.publisher import Publisher
from broker_sched.loops import first_of
from broker_sched.protocol.notices import QUEUE, Notice
from broker_sched.settings import load_settings
from broker_sched.worker import notices


def test_each_notice_is_heard_once_across_renewals(lab, monkeypatch):
    monkeypatch.setattr(notices, "_RENEW_SECONDS", 0.01)
    settings = load_settings(**lab.settings)

    async def main():
        connection, changed, heard = await Connection.open(lab.url, "test"), asyncio.Event(), []
        publisher = Publisher(settings, "test", lambda c: c.declare(settings, ["default"]))
        await publisher.reconnector.get()
        follower = notices.NoticeFollower(lab.names.notices, publisher, changed.set)
        apply = follower._apply
        follower._apply = lambda notice, at: heard.append(notice.name) or apply(notice, at)
        await follower.follow_stream(channel := await connection.channel())
        (tag,) = channel.pika.consumer_tags
        channel.pika._send_method(spec.Basic.Cancel(tag, nowait=True))  # Behind pika's back.
        await channel.call(channel.pika.basic_qos)

        async def pause_one_by_one():
            for name in map(str, range(30)):
                await follower._publish(Notice(QUEUE, name, version=1, is_on=True))
                while name not in follower.paused_queues:
                    changed.clear()
                    await changed.wait()

        async with asyncio.timeout(60):
            await first_of(follower.keep_following(connection, channel), pause_one_by_one())
        assert heard == list(map(str, range(30)))
        await publisher.reconnector.close()
        await connection.close()

    asyncio.run(main())
