"""Wakes the requests that wait for jobs to end."""

import asyncio
import contextlib
from collections.abc import Collection, Iterator, Sequence


class Waiters:
    def __init__(self) -> None:
        self._by_id: dict[str, set[asyncio.Event]] = {}

    @contextlib.contextmanager
    def watching(self, ids: Collection[str]) -> Iterator[asyncio.Event]:
        """The event is set when one of the jobs may have ended. Enter before reading the store."""
        event = asyncio.Event()
        for job_id in ids:
            self._by_id.setdefault(job_id, set()).add(event)
        try:
            yield event
        finally:
            for job_id in set(ids):
                self._by_id[job_id].discard(event)
                if not self._by_id[job_id]:
                    del self._by_id[job_id]

    def wake(self, ids: Sequence[str]) -> None:
        for job_id in self._by_id.keys() & ids if self._by_id else ():
            for event in self._by_id[job_id]:
                event.set()
