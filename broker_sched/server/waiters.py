"""Wakes the requests that wait for jobs to end."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence

from broker_sched.store.recording import DeadLetter, Record, Report


class Waiters:
    def __init__(self) -> None:
        self._by_id: dict[str, set[asyncio.Event]] = {}

    @contextlib.contextmanager
    def watching(self, ids: Sequence[str]) -> Iterator[asyncio.Event]:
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

    def committed(self, records: list[Record]) -> None:
        if not self._by_id:
            return
        for r in records:
            if isinstance(r, Report | DeadLetter) and r.event.state.is_final:
                for event in self._by_id.get(r.event.id, ()):
                    event.set()
