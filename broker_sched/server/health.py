"""Notices when one of the server's services has work and makes no progress."""

import contextlib
import time
from collections.abc import Callable, Iterator

from broker_sched.protocol.fleet import Stall

TRACKER, CLOCK, RELAY, CONTINUER = "tracker", "clock", "relay", "continuer"
SERVICES = (TRACKER, CLOCK, RELAY, CONTINUER)
STALLED_AFTER = 5


class Health:
    def __init__(self) -> None:
        self._busy: dict[object, tuple[str, float, Callable[[], str]]] = {}

    @contextlib.contextmanager
    def working(self, service: str, explain: Callable[[], str]) -> Iterator[None]:
        """Covers one step of a service, with its retries. `explain` says what it waits for."""
        step = object()
        self._busy[step] = service, time.monotonic(), explain
        try:
            yield
        finally:
            del self._busy[step]

    def stalls(self) -> list[Stall]:
        """The services whose present step has taken too long."""
        now, found = time.monotonic(), {}
        for service, since, explain in reversed(self._busy.values()):
            if now - since > STALLED_AFTER:
                found[service] = Stall(service, round(now - since, 1), explain())
        return list(found.values())
