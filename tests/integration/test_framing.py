"""The shortcut through pika must agree with pika."""

import asyncio
import json

import pika
from hypothesis import given, settings
from hypothesis import strategies as st

from broker_sched.amqp.connection import Connection
from broker_sched.amqp.framing import FrameWriter
from broker_sched.protocol.message import Message

bodies = st.binary(max_size=40) | st.sampled_from([131_063, 131_064, 131_065, 300_000]).map(bytes)
headers = st.dictionaries(st.sampled_from("ab"), st.sampled_from([1, True, [1], [True], "é"]))
properties = st.fixed_dictionaries({}, optional={"priority": st.integers(0, 2), "headers": headers})
keys = st.sampled_from(["", "é", b"\xff"])


def test_messages_come_back_as_they_were_sent_however_the_stream_is_cut(lab):
    exchange = lab.names.peers
    lab.channel.exchange_declare(exchange, "fanout", durable=True)

    async def round_trip(messages, piece):
        connection, arrived = await Connection.open(lab.url, "test"), asyncio.Queue()
        read = connection.pika._on_data_available
        connection.pika._on_data_available = lambda data: [
            read(data[at : at + piece]) for at in range(0, len(data), piece)
        ]
        channel = await connection.channel()
        queue = (await channel.call(channel.pika.queue_declare, "", exclusive=True)).queue
        await channel.call(channel.pika.queue_bind, queue, exchange)
        await channel.consume(queue, lambda _, *delivery: arrived.put_nowait(delivery), 0)
        FrameWriter(channel.pika).send(messages)
        for m in messages:
            as_given = pika.BasicProperties(**m.properties)
            channel.pika.basic_publish(m.exchange, m.routing_key, m.body, as_given)
        found = [await asyncio.wait_for(arrived.get(), 30) for _ in messages * 2]
        await connection.close()
        return found

    @settings(max_examples=12)
    @given(
        st.lists(st.builds(Message, st.just(exchange), keys, bodies, properties), max_size=12),
        st.sampled_from([101, 1009, 1 << 20]),
    )
    def agree(messages, piece):
        found = asyncio.run(round_trip(messages, piece))
        for tag, (sent, (method, got, body)) in enumerate(zip(messages * 2, found, strict=True), 1):
            assert (method.delivery_tag, method.redelivered) == (tag, False)
            assert (method.exchange, method.routing_key) == (exchange, sent.routing_key)
            assert (got.priority, body) == (sent.properties.get("priority"), sent.body)
            sent_headers = sent.properties.get("headers", {})
            assert json.dumps(got.headers or {}, sort_keys=True) == json.dumps(
                sent_headers, sort_keys=True
            )

    agree()
