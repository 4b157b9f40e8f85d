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


Session = TypeVar("Session", bound=Closable)


class Reconnector(Generic[Session]):
    """Holds the session that `opener` makes from a URL, and replaces it once it has closed.

    A long-running process sets `keeps_trying`. Failures are then logged, and after the first
    success even a refused login is tried again: a broker restored from a backup may refuse
    logins for a while.
    """

    def __init__(
        self,
        settings: Settings,
        name: str,
        opener: Callable[[str], Awaitable[Session]],
        *,
        keeps_trying: bool = False,
    ) -> None:
        self.current: Session | None = None
        self._settings = settings
        self._name = name
        self._opener = opener
        self._keeps_trying = keeps_trying
        self._lock = asyncio.Lock()
        self._url_index = 0
        self._has_worked = False
        self._last_error = ""

    async def get(self) -> Session:
        """Returns an open session, trying the URLs in turn. The caller sets the deadline."""
        if self.current is not None and self.current.is_open:
            return self.current
        async with self._lock:
            if self.current is None or not self.current.is_open:
                await self.close()
                self.current = await self._open()
            return self.current

    async def get_within(self, seconds: float) -> Session:
        try:
            async with asyncio.timeout(seconds):
                return await self.get()
        except TimeoutError:
            raise self.unavailable(seconds) from None

    def try_next_url(self) -> None:
        self._url_index += 1

    def unavailable(self, seconds: float) -> BrokerUnavailable:
        cause = self._last_error or "the broker does not answer"
        return BrokerUnavailable(f"{cause} (tried for {seconds:g} s)")

    async def close(self) -> None:
        current, self.current = self.current, None
        if current is not None:
            await current.close()

    async def _open(self) -> Session:
        pause = _FIRST_PAUSE
        while True:
            try:
                urls = self._settings.urls()
                opened = await self._opener(urls[self._url_index % len(urls)])
            except (ConnectionLost, ConfigError) as error:
                retries_any_error = self._keeps_trying and self._has_worked
                if isinstance(error, ConfigError) and not retries_any_error:
                    raise
                if self._keeps_trying and str(error) != self._last_error:
                    log.warning("%s: %s; trying again", self._name, error)
                self._last_error = str(error)
                self._url_index += 1
            else:
                if self._keeps_trying and self._has_worked:
                    log.info("%s: connected again", self._name)
                self._has_worked = True
                self._last_error = ""
                return opened
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, _LONGEST_PAUSE)
