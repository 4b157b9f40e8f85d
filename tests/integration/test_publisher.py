"""The publisher of workers and servers, which goes on until the broker has confirmed."""

import asyncio
import re

from broker_sched.amqp import publisher
from broker_sched.protocol.message import Message
from broker_sched.settings import load_settings
from tests.support.proxy import Proxy

CONFIRM = re.compile(rb"\x01..\x00\x00\x00\x0d\x00\x3c\x00\x50.{9}\xce", re.DOTALL)


def test_a_confirm_that_never_comes_on_a_healthy_connection_does_not_hold_it_up(lab, monkeypatch):
    monkeypatch.setattr(publisher, "_SECONDS_BETWEEN_LOOKS", 0.2)
    inbox = lab.inbox()

    async def send(url):
        sender = publisher.Publisher(load_settings(url=url), "test", lambda _: asyncio.sleep(0))
        try:
            await asyncio.wait_for(sender.send([Message("", inbox, b"job", {})]), 30)
        finally:
            await sender.reconnector.close()

    with Proxy(lab.url) as proxy:
        proxy.rewrite = lambda data: CONFIRM.sub(b"", data) if proxy.connections == 1 else data
        asyncio.run(send(proxy.url))
        assert proxy.connections > 1
    assert lab.receive(inbox)[1] == b"job"
