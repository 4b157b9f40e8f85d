"""Recovery: a connection that is opened on demand, and again whenever it was lost."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from typing import Generic, Protocol, TypeVar

from broker_sched.amqp.errors import ConnectionLost
from broker_sched.model.errors import BrokerUnavailable, ConfigError
from broker_sched.settings import Settings

log = logging.getLogger(__name__)

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 3.0


class Closable(Protocol):
    @property
    def is_open(self) -> bool: ...

    async def close(self) -> None: ...


W = TypeVar("W", bound=Closable)


class Reconnector(Generic[W]):
    """Holds what `opener` makes from a URL.

    A `patient` link has a process depending on it: once it has worked, it outwaits even a
    refused login, which a broker restored from a backup may give for a while.
    """

    def __init__(
        self,
        settings: Settings,
        name: str,
        opener: Callable[[str], Awaitable[W]],
        *,
        keeps_trying: bool = False,
    ) -> None:
        self.current: W | None = None
        self._settings = settings
        self._name = name
        self._opener = opener
        self._keeps_trying = keeps_trying
        self._lock = asyncio.Lock()
        self._tries = 0
        self._has_worked = False
        self._trouble = ""

    async def get(self) -> W:
        """Tries until it works; the caller sets the deadline."""
        if self.current is not None and self.current.is_open:
            return self.current
        async with self._lock:
            if self.current is None or not self.current.is_open:
                await self.close()
                self.current = await self._open()
            return self.current

    async def get_within(self, seconds: float) -> W:
        try:
            async with asyncio.timeout(seconds):
                return await self.get()
        except TimeoutError:
            raise self.unavailable(seconds) from None

    def try_next_url(self) -> None:
        self._tries += 1

    def unavailable(self, seconds: float) -> BrokerUnavailable:
        cause = self._trouble or "the broker does not answer"
        return BrokerUnavailable(f"{cause} (tried for {seconds:g} s)")

    async def close(self) -> None:
        current, self.current = self.current, None
        if current is not None:
            await current.close()

    async def _open(self) -> W:
        pause = _FIRST_PAUSE
        while True:
            try:
                urls = self._settings.urls()
                opened = await self._opener(urls[self._tries % len(urls)])
            except (ConnectionLost, ConfigError) as error:
                if isinstance(error, ConfigError) and not (self._keeps_trying and self._has_worked):
                    raise
                if self._keeps_trying and str(error) != self._trouble:
                    log.warning("%s: %s; trying again", self._name, error)
                self._trouble = str(error)
                self._tries += 1
            else:
                if self._keeps_trying and self._has_worked:
                    log.info("%s: connected again", self._name)
                self._has_worked, self._trouble = True, ""
                return opened
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, _LONGEST_PAUSE)
