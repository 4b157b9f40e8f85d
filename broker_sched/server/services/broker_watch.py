"""Finds out whether the broker takes messages. It tells of an alarm only those who publish."""

import asyncio
import math
import time

from broker_sched.amqp.publisher import Publisher
from broker_sched.amqp.topology import Names
from broker_sched.protocol.message import Message

_PAUSE_SECONDS = 2
_CONFIRM_SECONDS = 2
"""A probe that is unconfirmed for longer shows a problem."""


class BrokerWatch:
    def __init__(self, publisher: Publisher, names: Names) -> None:
        self._publisher = publisher
        self._probe = Message(names.peers, "", b"", {}, best_effort=True)
        self._sent_at = math.inf
        self._recovered_at = -math.inf

    @property
    def problem(self) -> str | None:
        """Why the broker takes no messages, or None if it does."""
        return (
            self._publisher.problem if time.monotonic() > self._sent_at + _CONFIRM_SECONDS else None
        )

    def had_problem_within(self, seconds: float) -> bool:
        return self.problem is not None or time.monotonic() < self._recovered_at + seconds

    async def probe(self) -> None:
        """Returns once the broker has confirmed an empty message."""
        await self._publisher.send([self._probe])

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            self._sent_at = time.monotonic()
            await self.probe()
            if time.monotonic() > self._sent_at + _CONFIRM_SECONDS:
                self._recovered_at = time.monotonic()
            self._sent_at = math.inf
