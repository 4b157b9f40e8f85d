"""Publishing that goes on, across lost connections, until the broker has confirmed."""

import asyncio
import logging

from broker_sched.amqp import faults
from broker_sched.amqp.faults import Lost
from broker_sched.amqp.reconnector import Reconnector
from broker_sched.amqp.sessions import Batch, Prepare, PublishingSession
from broker_sched.protocol.message import Message
from broker_sched.settings import Settings

log = logging.getLogger(__name__)


class Publisher:
    """For workers and servers, which have no deadline and nobody to raise to."""

    def __init__(self, settings: Settings, name: str, prepare: Prepare) -> None:
        self.reconnector = Reconnector(
            settings,
            name,
            lambda url: PublishingSession.open(url, name, prepare),
            keeps_trying=True,
        )

    async def send(self, messages: list[Message]) -> None:
        batch = Batch(messages)
        pause = 0.05
        while batch.unconfirmed:
            try:
                await (await self.reconnector.get()).publish(batch)
                trouble = "a queue refused it"
            except Lost as lost:
                trouble = str(lost)
                if lost.code == faults.ACCESS_REFUSED:
                    # A reply that we may not send must not hold up the job's record.
                    batch.unconfirmed = {
                        index: message
                        for index, message in batch.unconfirmed.items()
                        if not message.best_effort
                    }
            if batch.unconfirmed:
                log.warning("a publish was not confirmed (%s); trying again", trouble)
                await asyncio.sleep(pause)
                pause = min(pause * 2, 3)
